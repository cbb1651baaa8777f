PYTHON ?= python3
# The model's engine: vLLM beside a GPU, transformers without one.
EXTRA ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),vllm,cpu)
# More extras, such as TRACKERS=tensorboard,wandb. The tests install theirs in .venv-trackers.
TRACKERS ?=

BIN := .venv/bin
PARALLEL := --numprocesses logical --maxprocesses 2 --dist loadfile --no-loadscope-reorder
# uv does not read pip's settings, so hand it the two that mirrors use.
UV_SOURCES := $(addprefix --find-links ,$(PIP_FIND_LINKS)) $(addprefix --default-index ,$(PIP_INDEX_URL))
# Without cached bytecode every process that we start compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run lint test test-slow test-integrations bench docs pictures constraints

setup: .venv/installed-$(EXTRA)
ifneq ($(TRACKERS),)
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(UV_SOURCES) \
		--constraint constraints.txt --editable '.[$(TRACKERS)]'
endif

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "forkgym needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

.venv/installed-$(EXTRA): pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(UV_SOURCES) \
		--constraint constraints.txt --editable '.[$(EXTRA),data,math,ray,reasoning-gym]' --group dev
ifeq ($(EXTRA),vllm)
	$(BIN)/vllm download-kernels || echo 'FlashInfer has no kernels, so it needs nvcc.' \
		'To try again, run $(BIN)/vllm download-kernels beside a GPU.' >&2
endif
	touch $@

run: setup
	$(BIN)/gym rollout appworld --limit 2 --group-size 4 --max-turns 3 --max-tokens 96 --out rollouts.jsonl

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(PARALLEL)

test-slow: setup
	$(BIN)/pytest -m slow $(PARALLEL)

test-integrations: setup
	$(BIN)/pytest -m integration

# A benchmark that misses a target fails, so the rest run first and the failures are listed last.
bench: setup
	@run() { echo "$$*"; "$$@" || failed="$$failed\n  $$*"; }; failed=; \
	run $(BIN)/python -m benchmarks.appworld; \
	run $(BIN)/python -m benchmarks.rollouts; \
	run $(BIN)/python -m benchmarks.openenv; \
	run $(BIN)/python -m benchmarks.containers; \
	run $(BIN)/python -m benchmarks.data; \
	run $(BIN)/python -m benchmarks.graders; \
	run $(BIN)/python -m benchmarks.search; \
	run $(BIN)/python -m benchmarks.search --real; \
	run $(BIN)/python -m benchmarks.teacher; \
	run $(BIN)/python -m benchmarks.curriculum; \
	run $(BIN)/python -m benchmarks.curriculum --real --case also-answered; \
	run $(BIN)/python -m benchmarks.cluster; \
	run $(BIN)/python -m benchmarks.store; \
	run $(BIN)/python -m benchmarks.store --readers 16; \
	run $(BIN)/python -m benchmarks.page; \
	run $(BIN)/python -m benchmarks.learning_with_forks; \
	run benchmarks/learning.sh; \
	[ -z "$$failed" ] || { printf 'These failed or missed a target:%b\n' "$$failed" >&2; exit 1; }

docs: setup
	$(BIN)/python -m docs.generate_reference

pictures: setup
	mkdir -p .pictures
	$(BIN)/python -m tests.servers.web.pictures .pictures
	cp .pictures/tree.png .pictures/tokens.png docs/pictures

constraints: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --python-version 3.11 \
		--python-platform x86_64-manylinux_2_35 --no-header --no-annotate --output-file constraints.txt
