from tests.support.s3_fixtures import bucket, proxy, server

__all__ = ["bucket", "proxy", "server"]
