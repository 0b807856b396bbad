"""Write anew all that the manual takes from the code: `python -m tests.docs.generate [PAGE...]`.

That is the API reference, the tables of families, options and abilities, and the output in
`console` blocks. With no arguments it does every page.
"""

import sys
from pathlib import Path

from tests.docs import api, tables
from tests.docs.pages import PAGES, Page

# For each page's file name, the function that returns its text.
GENERATED = {
    "api.md": api.reference,
    "architectures.md": tables.families,
    "format-options.md": tables.format_options,
    "what-survives.md": tables.what_survives,
}


def main(names):
    chosen = {Path(name).name for name in names}
    if unknown := chosen - {page.path.name for page in PAGES}:
        sys.exit(f"The manual has no page called {', '.join(sorted(unknown))}.")
    for page in PAGES:
        if chosen and page.path.name not in chosen:
            continue
        if make := GENERATED.get(page.path.name):
            page.path.write_text(make(page))
        if page.blocks("console"):
            from tests.docs.test_transcripts import rewrite  # slow to import

            rewrite(Page(page.path))


if __name__ == "__main__":
    main(sys.argv[1:])
