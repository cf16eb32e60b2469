# `make env` picks the Python: PYTHON=... if given, else the active one if it has detectron2, else .conda/.
PY = "$$(cat .make/python)"

.PHONY: demo test test-slow test-gpu lint docs bench-check bench-stop bench-wrapper env

demo: env
	$(PY) tools/demo.py

test: env
	$(PY) -m pytest -n 3 --dist loadgroup

test-slow: env
	$(PY) -m pytest -m slow

test-gpu: env
	$(PY) -m pytest -m gpu

lint: env
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports())"

docs: env
	$(PY) -m d2_ddp_guard explain --markdown > docs/rules.md

bench-check: env
	$(PY) benchmarks/check.py

bench-stop: env
	$(PY) benchmarks/stop.py

bench-wrapper: env
	$(PY) benchmarks/wrapper.py

env:
	@mkdir -p .make
	@python3 tools/make_env.py --python "$(PYTHON)" > .make/python.new
	@mv .make/python.new .make/python
