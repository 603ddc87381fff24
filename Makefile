PYTHON ?= python3
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
BIN := .venv/bin
UV := .uv/bin/uv
# Without bytecode, importing torch takes several times as long, and Python may be configured not to cache it.
INSTALL := $(UV) pip install --compile-bytecode --python .venv
EXPORT := $(UV) export --quiet --frozen --all-extras --all-groups --no-emit-project
TORCH = $$($(EXPORT) | grep -o '^torch==[0-9.]*')
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4
SLOW := slow or network

.PHONY: run test test-all docs lint install browser lock

run: install
	$(BIN)/gmb app

test: browser
	$(PYTEST) --dist=worksteal -m "not ($(SLOW))"

# Slow tests share servers and clusters per file, so each file stays on one worker.
test-all: lint test docs
	$(PYTEST) --dist=loadfile --no-loadscope-reorder -m "$(SLOW)"

docs: .venv/.developing
	$(BIN)/mkdocs build --strict

lint: .venv/.developing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

lock: | $(UV)
	$(UV) lock --upgrade --default-index https://pypi.org/simple

# Any Python can install uv, which then finds or downloads the one in .python-version.
$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

# On Linux, PyPI's torch brings gigabytes of CUDA libraries, which only a machine with a GPU needs. The lock file is
# applied as constraints, because `uv sync` would replace the CPU build.
.venv/.installed: uv.lock requirements.txt pyproject.toml package-lock.json .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(EXPORT) --no-emit-package torch --output-file .venv/constraints.txt
	if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
		UV_HTTP_RETRIES=1 $(INSTALL) --quiet --no-deps --default-index $(TORCH_CPU_INDEX) $(TORCH) 2>/dev/null || \
		echo "The CPU build of torch is not available from $(TORCH_CPU_INDEX). Installing PyPI's build."; \
	fi
	$(INSTALL) --constraints .venv/constraints.txt $(TORCH) --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(INSTALL) --quiet --constraints .venv/constraints.txt --group dev --group docs --editable '.[dask]'
	touch $@

# The system's Chromium if there is one, else Playwright's, else Debian's.
browser: .venv/.developing
	command -v chromium >/dev/null || $(BIN)/playwright install --with-deps --only-shell chromium || \
		{ apt-get update && apt-get install --yes --no-install-recommends chromium; }
