# docs/development.md describes each target.

GOLANGCI_VERSION := v2.15.0
NFPM_VERSION := v2.45.2

export PREFIX ?= /usr/local
export DESTDIR
VERSION ?= $(shell scripts/version.sh)
ARCHES ?= amd64 arm64

export WEIR_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/weir
export CGO_ENABLED := 0

GOLANGCI := $(WEIR_CACHE)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint
export NFPM := $(WEIR_CACHE)/nfpm-$(NFPM_VERSION)/nfpm
KERNELS ?= 6.1-amd64 6.12-amd64 6.1-arm64
KERNEL_PACKAGES ?= ./test/devices/... ./pkg/loader/... ./internal/testbed/...
LINT_PACKAGES ?= ./...

.PHONY: build install uninstall dist demo test test-kernels test-install test-systemd bench generate lint check-generated clean
.NOTPARALLEL:

build:
	scripts/build.sh bin/weir $(VERSION)

install: build
	@scripts/install-weir.sh install $(VERSION)

uninstall:
	@scripts/install-weir.sh uninstall

dist: $(NFPM)
	scripts/dist.sh dist $(VERSION) $(ARCHES)

demo: build
	scripts/as-root.sh bin/weir demo

test:
	@scripts/install.sh test
	scripts/test.sh $(TESTFLAGS)

test-kernels:
	@scripts/install.sh kernels
	test/vm/test.sh "$(KERNELS)" $(TESTFLAGS) $(KERNEL_PACKAGES)

test-install: dist
	@scripts/install.sh packages
	test/install/packages.sh

test-systemd: $(NFPM)
	@scripts/install.sh kernels
	test/install/systemd.sh

bench:
	@scripts/install.sh bench
	go run -exec "'$(CURDIR)/scripts/as-root.sh'" ./test/bench $(BENCHFLAGS)

generate:
	@scripts/install.sh generate
	go generate ./...

lint: $(GOLANGCI)
	@scripts/install.sh lint
	go vet -tags vm $(LINT_PACKAGES)
	$(GOLANGCI) run $(LINT_PACKAGES)
	find . -name '*.[ch]' -exec clang-format-19 --dry-run --Werror {} +
	find . -name '*.sh' -exec shellcheck .ci/run {} +

check-generated:
	@scripts/install.sh generate
	scripts/check-generated.sh
	go mod tidy -diff

clean:
	rm -rf bin dist

$(GOLANGCI):
	@echo "building golangci-lint $(GOLANGCI_VERSION) into $(@D)"
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)

$(NFPM):
	@echo "building nfpm $(NFPM_VERSION) into $(@D)"
	GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)
