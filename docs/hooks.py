"""MkDocs hooks that generate the command-line reference and include the Markdown files outside `docs/`."""

import io
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from gmb.cli.main import COMMAND_DESCRIPTIONS, build_parser

_INCLUDED_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "assets/README.md": "credits.md",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the generated and included pages."""
    files.append(File.generated(config, "cli.md", content=_build_cli_reference()))
    for source, page in _INCLUDED_PAGES.items():
        files.append(File.generated(config, page, content=Path(config.docs_dir, "..", source).read_text("utf-8")))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Convert links between the repository's files into links between the site's pages."""
    markdown = re.sub(r"\]\((\.\./)?(docs/)?", "](", markdown)
    for source, page in _INCLUDED_PAGES.items():
        markdown = markdown.replace(f"]({source}", f"]({page}")
    return markdown


def _build_cli_reference() -> str:
    sections = ["# Command line"]
    for name in COMMAND_DESCRIPTIONS:
        with redirect_stdout(io.StringIO()) as help_text, suppress(SystemExit):
            build_parser(name).parse_args([name, "--help"])
        sections.append(f"## gmb {name}\n\n```text\n{help_text.getvalue()}```")
    return "\n\n".join(sections)
