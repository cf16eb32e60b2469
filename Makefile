# `make env` picks the Python: PYTHON=... if given, else the active one if it has detectron2, else .conda/.
PY = "$$(cat .make/python)"
# With more threads than free cores, that build of torch spends minutes on a small convolution.
COMPAT_PY = $(WITH_BYTECODE) OMP_NUM_THREADS=1 "$$(cat .make/python-compat)"
# The tests start thousands of processes, and without bytecode each would compile its modules anew.
WITH_BYTECODE = PYTHONDONTWRITEBYTECODE=
# Besides MMDetection's tests: those that meet the parts of Python and torch that change between versions.
COMPAT_TESTS = tests/step tests/engine tests/runtime tests/released tests/distributed/test_synchronisation.py tests/distributed/test_busy_ranks.py tests/ddp/test_wrapper.py tests/install/test_inferred.py $(addprefix tests/d2/,test_steps.py test_lazy.py test_same_as_stock.py test_samples.py)

.PHONY: demo test test-slow test-differential test-injection test-compat test-trainers test-newest test-install test-gpu lint docs bench bench-gpu bench-faults bench-reports bench-check bench-features bench-copies bench-stop bench-exits bench-recovery env

demo: env
	$(PY) tools/demo.py

test: env
	$(WITH_BYTECODE) $(PY) -m pytest -n 4 --dist loadgroup

test-slow: env
	$(PY) -m pytest -m slow

test-differential: env
	$(PY) -m testing.differential $(SEEDS)
	$(PY) -m testing.differential --installed $(SEEDS)

test-injection: env
	$(PY) -m testing.injection $(OPTIONS)

test-compat:
	@mkdir -p .make
	@python3 tools/make_env.py --compat > .make/python-compat
	$(COMPAT_PY) -m pytest -n 2 --dist loadgroup -m compat
	$(COMPAT_PY) -m pytest -n 2 --dist loadgroup -m "not slow and not compat" $(COMPAT_TESTS)

test-trainers: env
	@python3 tools/make_env.py --python $(PY) --trainers > .make/python-trainers
	$(WITH_BYTECODE) "$$(cat .make/python-trainers)" -m pytest -n 2 --dist loadfile -m trainers tests/trainers

test-newest:
	@mkdir -p .make
	@python3 tools/make_env.py --newest > .make/python-newest
	$(WITH_BYTECODE) "$$(cat .make/python-newest)" -m pytest -n 4 --dist loadgroup

test-install: env
	$(PY) -m pytest -m install

test-gpu: env
	$(PY) -m pytest tests/gpu -m gpu --real-gpus

lint: env
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) tools/check_patching.py
	$(PY) -c "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports())"

docs: env
	$(PY) tools/make_docs.py

bench: env
	$(PY) -m benchmarks.overhead $(PART)

bench-gpu: env
	$(PY) -m benchmarks.gpu

bench-faults: env
	$(PY) -m benchmarks.faults

bench-reports: env
	$(PY) -m benchmarks.reports

bench-check: env
	$(PY) -m benchmarks.check --without detectron2 --rounds 9
	$(PY) -m benchmarks.yolo --commands check fix --rounds 11
	$(PY) -m benchmarks.yolo --formats voc labelme --files 10000
	$(PY) -m benchmarks.yolo --formats folders --files 300 3000

bench-features: env
	$(PY) -m benchmarks.features

bench-copies: env
	$(PY) -m benchmarks.copies $(or $(PART),unrelated)

bench-exits: env
	$(PY) -m benchmarks.exits

bench-recovery: env
	@python3 tools/make_env.py --python $(PY) --trainers > .make/python-trainers
	$(PY) -m benchmarks.recovery output/bench-recovery rcnn detr snapshots $(OPTIONS)
	"$$(cat .make/python-trainers)" -m benchmarks.recovery output/bench-recovery ultralytics

bench-stop: env
	$(PY) benchmarks/stop.py

env:
	@mkdir -p .make
	@python3 tools/make_env.py --python "$(PYTHON)" > .make/python.new
	@mv .make/python.new .make/python
