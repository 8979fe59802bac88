# docs/development.md describes each target.

GOLANGCI_VERSION := v2.15.0

export WEIR_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/weir
export CGO_ENABLED := 0

GOLANGCI := $(WEIR_CACHE)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint
KERNELS ?= 6.1-amd64 6.12-amd64 6.1-arm64
KERNEL_PACKAGES ?= ./pkg/loader/... ./internal/testbed/...
LINT_PACKAGES ?= ./...

.PHONY: build demo test test-kernels bench generate lint check-generated clean
.NOTPARALLEL:

build:
	go build -trimpath -o bin/weir ./cmd/weir

demo: build
	scripts/as-root.sh bin/weir demo

test:
	@scripts/install.sh test
	scripts/test.sh $(TESTFLAGS)

test-kernels:
	@scripts/install.sh kernels
	test/vm/test.sh "$(KERNELS)" $(TESTFLAGS) $(KERNEL_PACKAGES)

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
