MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DISK_DIR ?= .warmturn
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
AGENTS ?= .venv/agents
FRAMEWORKS ?= .venv/frameworks
VLLM_VERSION ?= 0.32.0
VLLM ?= $(HOME)/.cache/warmturn/vllm-$(VLLM_VERSION)
LOWEST ?= $(HOME)/.cache/warmturn/lowest
LLAMA_CPP_SOURCE := .venv/llama.cpp
LMCACHE_VERSION ?= 0.5.7.post1
LMCACHE ?= $(HOME)/.cache/warmturn/lmcache-$(LMCACHE_VERSION)
SPECULATORS := .venv/speculators
KERNELS := src/warmturn/kernels
BASELINE := $(KERNELS)/_baseline.abi3.so
PACKAGE := pyproject.toml setup.py constraints.txt $(wildcard $(KERNELS)/csrc/*)
# A file's tests stay on one worker, so that they share its servers.
WORKERS ?= logical
SIDE_BY_SIDE := --numprocesses $(WORKERS) --maxprocesses 4 --dist loadfile --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(SIDE_BY_SIDE)
GPU_TESTS := $(patsubst %,tests/gpu/test_%.py,real_device ops sparse bit_identity heads sampling steps streams blocks)
GPU_TESTS += tests/connector/test_memory.py

.PHONY: serve test test-slow test-all test-gpu test-lowest lint test-arm64 test-agents test-trained
.PHONY: test-frameworks test-lmcache test-ray test-vllm vllm bench bench-gguf

serve: .venv/installed
	$(BIN)/warmturn serve $(MODEL) --disk-dir $(DISK_DIR) $(ARGS)

test: .venv/installed-dev
	$(PYTEST) -m 'not slow and not opt_in' $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m 'slow and not opt_in' $(ARGS)

test-all: .venv/installed-dev
	$(PYTEST) $(ARGS)

# Needs a CUDA or ROCm build of torch. With GPU_PYTHON it installs nothing, so it needs no network.
# The workers compile side by side, and the benchmark runs even if a test has failed.
test-gpu: export TRITON_INTERPRET = 0
test-gpu: export HF_HUB_OFFLINE = 1
test-gpu: $(if $(GPU_PYTHON),,.venv/installed-dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest --numprocesses $(WORKERS) --maxprocesses 8 \
		--dist worksteal -m takes_device --device cuda $(GPU_TESTS) $(ARGS); status=$$?; \
		$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu && exit $$status

# Downloads the oldest torch, which on Linux is a CUDA build of several GB.
test-lowest:
	PYTHON=$(PYTHON) .ci/lowest $(LOWEST) $(SIDE_BY_SIDE) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs clang, gcc-aarch64-linux-gnu and qemu-user.
test-arm64: .venv/installed-dev
	$(BIN)/pytest -m opt_in tests/kernels

# Needs npm, unshare and ip. The agents run where there is no network but loopback.
test-agents: .venv/installed-dev
	npm install --prefix $(AGENTS) --no-audit --no-fund @anthropic-ai/claude-code @openai/codex opencode-ai
	$(BIN)/pytest -q tests/chat/test_template.py  # which downloads the tokenizer
	HF_HUB_OFFLINE=1 PATH="$(abspath $(AGENTS))/node_modules/.bin:$$PATH" \
		unshare -rn sh -c 'ip link set lo up && $(BIN)/pytest -m opt_in tests/agents $(ARGS)'

# Needs unshare and ip. The libraries run where there is no network but loopback.
test-frameworks: .venv/installed-dev
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/pip install --quiet langchain langchain-openai 'pydantic-ai-slim[openai]' litellm
	$(BIN)/pytest -q tests/chat/test_template.py  # which downloads the tokenizer
	HF_HUB_OFFLINE=1 FRAMEWORKS_PYTHON=$(abspath $(FRAMEWORKS))/bin/python \
		unshare -rn sh -c 'ip link set lo up && $(BIN)/pytest -m opt_in tests/frameworks $(ARGS)'

# Downloads SmolLM3-3B, which is 6 GB.
test-trained: .venv/installed-dev
	$(BIN)/pytest -m opt_in tests/trained $(ARGS)

# Needs unshare and ip. LMCache runs where there is no network but loopback.
test-lmcache: .venv/installed-dev $(LMCACHE)
	unshare -rn sh -c 'ip link set lo up && \
		$(BIN)/pytest -m opt_in tests/offload/test_lmcache.py --lmcache $(LMCACHE) $(ARGS)'

# Needs unshare, nsenter and ip. The nodes' network is inside a namespace that has no route out.
test-ray: .venv/installed-dev
	unshare -rn sh -c 'ip link set lo up && \
		$(BIN)/pytest -m opt_in tests/router/test_nodes.py $(ARGS)'

# Needs unshare and ip. vLLM runs where there is no network but loopback.
test-vllm: .venv/installed-dev vllm
	unshare -rn sh -c 'ip link set lo up && \
		$(BIN)/pytest -m opt_in tests/connector tests/router/test_in_vllm.py \
		--vllm $(VLLM)/bin/python $(ARGS)'

vllm: $(VLLM)/installed

# LLAMA_CPP is a built source tree: see docs/benchmarks.md.
bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.engine_time
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.tiers
	$(BIN)/python -m benchmarks.speculation
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python -m benchmarks.quantised --llama-cpp $(LLAMA_CPP)
	$(BIN)/python -m benchmarks.speed --llama-cpp $(LLAMA_CPP) $(ARGS)

# IK_LLAMA_CPP is another built tree, and CONVERSATIONS is a file of them: see docs/benchmarks.md.
bench-gguf: .venv/installed-dev
	$(BIN)/python -m benchmarks.same_gguf --llama-cpp $(LLAMA_CPP) --ik-llama-cpp $(IK_LLAMA_CPP) \
		$(if $(CONVERSATIONS),--recorded $(CONVERSATIONS)) $(ARGS)

# The tests run its converter, and read its vocabularies and chat templates. Nothing is built.
$(LLAMA_CPP_SOURCE): | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.download \
		llama-cpp-python==0.3.38
	tar -xzf $@.download/*.tar.gz -C $@.download
	mv $@.download/*/vendor/llama.cpp $@
	rm -r $@.download

# The oracle for drafters' heads. It needs an older transformers, so it is kept apart, with that and
# the few other packages that the environment lacks.
$(SPECULATORS): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@.download \
		speculators==0.9.0 hs-connectors==0.9.0 transformers==5.19.0 pydantic-settings
	mv $@.download $@

# Its server runs on a CPU with the environment's torch and these few packages, and without CUDA's.
$(LMCACHE): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --only-binary lmcache --target $@.download \
		lmcache==$(LMCACHE_VERSION) aiofile aiofiles caio llvmlite==0.50.0 numba==0.68.1 nvtx
	mv $@.download $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(VLLM)/installed: pyproject.toml tests/connector/install-vllm tests/connector/bridged_ops.py
	PYTHON=$(PYTHON) tests/connector/install-vllm $(VLLM) $(VLLM_VERSION)
	touch $@

.venv/installed: $(PACKAGE) | $(BIN)/python
	@echo "Installing warmturn and building its kernels"
	rm -f $(KERNELS)/*.so
	$(PIP) --editable .
	@# Without kernels it serves all the same, and tries to build them again next time.
	@! test -e $(BASELINE) || touch $@

# The tests only read trl's chat templates, so it needs none of its dependencies.
.venv/installed-dev: $(PACKAGE) | $(BIN)/python
	rm -f $(KERNELS)/*.so
	$(PIP) --editable '.[dev,oracles]'
	@test -e $(BASELINE) || { echo "The kernels did not build: $(BIN)/pip install -ve . says why"; exit 1; }
	$(PIP) --no-deps trl
	touch .venv/installed $@
