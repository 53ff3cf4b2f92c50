# Each target sets up what it needs in $(VENV), once.

PYTHON ?= python3
VENV ?= .venv
AUDIO ?= build/sample.wav
TORCH ?= torch==2.13.0
export AUDIO

BIN := $(VENV)/bin
FLATC_VERSION := 25.12.19
FLATC := $(VENV)/flatc-$(FLATC_VERSION)/bin/flatc
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# NVIDIA publishes its wheels for Linux, and with them the CUDA kernels compile without a GPU.
ifeq ($(shell uname -s),Linux)
TEST_EXTRAS := dev,demo,dask,examples,cuda
else
TEST_EXTRAS := dev,demo,dask,examples
endif
SPEECH := <speak><break time="1s"/>Hello. This voice was made by a speech synthesiser.<break time="1500ms"/>\
	The detector that hears it runs on code that was generated a moment ago.<break time="1s"/>\
	Goodbye for now.<break time="1s"/></speak>

.PHONY: help demo test slow lint generate current peers packages loops cross bench installs stress
.DELETE_ON_ERROR:
.NOTPARALLEL:

help:
	@echo "make demo    find the speech in a sample, or in AUDIO=file.wav, beside ONNX Runtime"
	@echo "make test    run the linters and the tests; PYTEST_ARGS= goes to pytest"
	@echo "make slow    run the tests that 'make test' leaves out for their time"
	@echo "make lint    run the linters alone"
	@echo "make generate  write what follows from the op specs and the schemas; needs micromamba"
	@echo "make peers   install torch and OpenVINO, which the benchmarks race and a few tests need"
	@echo "make packages  install four packages that use onnxruntime, which test patch_onnxruntime"
	@echo "make loops   install seven packages with recurrent loops, which test the back end for torch.compile"
	@echo "make cross   install gcc and qemu for aarch64, which test the objects for that machine; needs apt"
	@echo "make bench   race the CPU layer suite; BENCH_ARGS= goes to the suite"
	@echo "make installs  try a wheel, an install from git, each extra alone, the oldest dependencies,"
	@echo "               the oldest and the newest torch, and free-threaded Python; needs micromamba"
	@echo "make stress  try damaged files, random models, interrupts, threads and replaced layers; takes over an hour"

demo: $(VENV)/.demo $(filter build/sample.wav,$(AUDIO))
	@$(BIN)/python examples/find_speech.py -- "$$AUDIO"

# Many tests start a Python of their own, which would else compile the package again.
test: lint
	$(BIN)/python -m compileall -q -j 0 src tests/support
	$(BIN)/python -m pytest -n auto -m "not slow" $(PYTEST_ARGS)

slow: $(VENV)/.test peers loops
	$(BIN)/python -m pytest -n auto -m slow $(PYTEST_ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(FLATC) | $(VENV)/.test
	$(BIN)/python -m tools.generate --flatc $(abspath $(FLATC))

current: $(FLATC) | $(VENV)/.test
	$(BIN)/python -m tools.generate --flatc $(abspath $(FLATC)) --check

$(FLATC): | $(BIN)/python
	micromamba create --yes --quiet --prefix $(abspath $(@D)/..) --override-channels --channel conda-forge \
		flatbuffers=$(FLATC_VERSION)

bench: peers
	$(BIN)/python benchmarks/cpu_layers.py $(BENCH_ARGS)

# An older pip takes the wheels of the ordinary Python for the free-threaded one.
installs: | $(BIN)/python
	$(INSTALL) "pip>=24.1"
	$(BIN)/python tools/installs.py

stress: $(VENV)/.test peers
	for kind in models plans graphs texts; do PYTHONPATH=tests $(BIN)/python -m support.stress $$kind 10000 || exit; done
	PYTHONPATH=tests $(BIN)/python -m support.stress cpu 20000
	PYTHONPATH=tests $(BIN)/python -m support.stress cpu-kernels 130
	for kind in interrupts repeats cpu-windows replace; do \
		PYTHONPATH=tests $(BIN)/python -m support.stress $$kind 300 || exit; done

peers: $(VENV)/.peers

packages: $(VENV)/.packages

loops: $(VENV)/.loops

cross:
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-gcc >/dev/null || { \
		$(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends \
			qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross >/dev/null; }

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Only silero-vad's model file is used, so the package comes without its torch.
$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[demo]"
	$(INSTALL) --no-deps silero-vad==6.3
	@touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$(TEST_EXTRAS)]"
	@touch $@

# torch.onnx.export needs onnxscript. Besides NumPy, OpenVINO depends only on its telemetry.
$(VENV)/.peers: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[bench,torch]" "$(TORCH)" onnxscript
	$(INSTALL) --no-deps openvino
	@touch $@

# silero-vad takes the peers' torch. rapidocr takes ddddocr's OpenCV, which needs no display libraries.
$(VENV)/.packages: pyproject.toml | $(BIN)/python
	$(INSTALL) faster-whisper==1.2.1 ddddocr==1.6.1 pyclipper shapely six
	$(INSTALL) --no-deps silero-vad==6.3 rapidocr-onnxruntime==1.4.4
	@touch $@

# These take the peers' torch, and come with only what their recurrent models import. torchaudio's libraries
# load only beside a CUDA build of torch, and it runs without them.
$(VENV)/.loops: $(VENV)/.peers
	$(INSTALL) gymnasium==1.4.0 loguru==0.8.0 nir==1.0.8 regex safetensors tqdm "tokenizers~=0.23.1" \
		"huggingface-hub~=2.4"
	$(INSTALL) --no-deps snntorch==1.0.0 spikingjelly==2.0.0 norse==1.1.0 nirtorch==2.6 ncps==1.0.1 \
		torchaudio==2.11.1 stable-baselines3==2.9.2 sb3-contrib==2.9.2 transformers==5.27.1
	$(BIN)/python -c "import torchaudio" 2>/dev/null || rm $(VENV)/lib/python*/site-packages/torchaudio/lib/*.so
	@touch $@

build/sample.wav:
	@command -v espeak-ng >/dev/null || { \
		echo "Installing espeak-ng, which speaks the sample. AUDIO=file.wav needs none."; \
		if command -v apt-get; then $(SUDO) apt-get update -qq; $(SUDO) apt-get install -qq espeak-ng; \
		elif command -v dnf; then $(SUDO) dnf install -qy espeak-ng; \
		elif command -v brew; then brew install --quiet espeak-ng; \
		else echo "Found none of apt-get, dnf and brew: install espeak-ng yourself." >&2; false; fi >/dev/null; }
	@mkdir -p $(@D)
	espeak-ng -m -v en-us -s 150 -w $@ '$(SPEECH)'
