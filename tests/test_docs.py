"""The manual's snippets and the examples run, and the command reference is current."""

import doctest
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = sorted((ROOT / "examples").glob("*.py"))


@pytest.fixture(autouse=True)
def _find_this_h5pack(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def bucket(monkeypatch):
    """``s3://bucket``, on loopback."""
    from servers import free_ports, run_server, stay_on_this_machine  # pages run this file without them

    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    stay_on_this_machine(monkeypatch)
    [port] = free_ports(1)
    with run_server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        s3fs.S3FileSystem(endpoint_url=url).mkdir("bucket")
        yield


def snippets(page):
    return re.findall(
        r"^```(python|pycon|bash|console)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
    )


def check_console(block):
    """Each command prints what the page shows, but for times and sizes. Three dots stand for any lines."""
    for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        done = subprocess.run(
            command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        printed, shown = (re.sub(r" in [\d.]+ s\b|[\d.]+ [kM]B", "", text) for text in (done.stdout, shown))
        pattern = "(.*\n)*".join(map(re.escape, shown.split("...\n")))
        assert re.fullmatch(pattern, printed), f"$ {command}\n{done.stdout}"


def check_pycon(block, names):
    """Each line of Python prints what the page shows. Later blocks see the names that it sets."""
    session = doctest.DocTestParser().get_doctest(block, names, "the page", None, 0)
    assert not doctest.DocTestRunner().run(session, clear_globs=False).failed
    names.update(session.globs)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.posix("the manual's commands are written for bash")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run_in_order(page, request):
    """A page's Python blocks share their names, so they are one script, which runs the rest too."""
    if any("torch" in code for _, code in snippets(page)):
        pytest.importorskip("torch")
    if any("s3://bucket" in code for _, code in snippets(page)):
        request.getfixturevalue("bucket")
    os.symlink(ROOT / "examples", "examples")
    shell = "__import__('subprocess').run(['bash', '-euo', 'pipefail', '-c', {!r}], check=True)"
    console = f"__import__('runpy').run_path({__file__!r})['check_console']({{!r}})"
    pycon = f"__import__('runpy').run_path({__file__!r})['check_pycon']({{!r}}, globals())"
    forms = {"python": "{}", "pycon": pycon, "bash": shell, "console": console}
    script = [forms[language].format(code) for language, code in snippets(page)]
    run(sys.executable, "-c", "\n".join(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_command_reference_is_current():
    made = run(sys.executable, ROOT / "docs/make_commands.py")
    assert made.split() == (ROOT / "docs/commands.md").read_text("utf-8").split(), "run `make reference`"


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_examples_run(script):
    assert run(sys.executable, script)


@pytest.mark.posix("it needs make")
def test_the_example_makefile_rebuilds_only_when_shards_change():
    def rebuilds():
        return "h5pack convert" in run("make", "-f", ROOT / "examples/Makefile")

    run(sys.executable, ROOT / "examples/make_shards.py")
    assert [rebuilds(), rebuilds()] == [True, False]
    for change in (Path.touch, Path.unlink):
        time.sleep(0.02)  # past the granularity of file times
        change(Path("shards/part-1.csv"))
        assert [rebuilds(), rebuilds()] == [True, False]


def test_the_most_used_flags_fit_the_first_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run("h5pack", "convert", "--help").splitlines().index("Output:") <= 24


def test_shell_completion():
    completing = {
        "_H5PACK_COMPLETE": "bash_complete",
        "COMP_WORDS": "h5pack convert --comp",
        "COMP_CWORD": "2",
    }
    assert "--compression" in subprocess.check_output(["h5pack"], env={**os.environ, **completing}, text=True)
