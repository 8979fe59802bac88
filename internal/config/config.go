// Package config reads the directory that says what weir does at boot.
package config

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

// Dir is a configuration directory.
type Dir string

// DefaultDir is the host's.
const DefaultDir Dir = "/etc/weir"

const maxInterfaces = 4096

// Modes lists the modes that an operator can ask for.
var Modes = []string{string(loader.Auto), string(loader.Native), string(loader.Generic), string(loader.TC)}

// PolicyPath names the policy file.
func (d Dir) PolicyPath() string { return filepath.Join(string(d), "policy.yaml") }

// InterfacesPath names the list of interfaces to protect at boot.
func (d Dir) InterfacesPath() string { return filepath.Join(string(d), "interfaces") }

// HasPolicy reports whether the policy file is there. One that cannot be read, such as a broken
// link, counts: it must give an error and not the built-in policy.
func (d Dir) HasPolicy() bool {
	_, err := os.Lstat(d.PolicyPath())
	return !errors.Is(err, os.ErrNotExist)
}

// Interface is one line of the interfaces file.
type Interface struct {
	Name string
	Mode loader.Mode
}

// Interfaces reads the interfaces to protect at boot. A missing file names none.
func (d Dir) Interfaces() ([]Interface, error) {
	file, err := os.Open(d.InterfacesPath())
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	return parseInterfaces(file.Name(), file)
}

// ParseMode reads the name of a mode, in any letter case.
func ParseMode(text string) (loader.Mode, error) {
	mode := strings.ToLower(strings.TrimSpace(text))
	if !slices.Contains(Modes, mode) {
		return "", fmt.Errorf("%q is not a mode; use auto, native, generic or tc", text)
	}
	return loader.Mode(mode), nil
}

func parseInterfaces(name string, r io.Reader) ([]Interface, error) {
	var interfaces []Interface
	lines := bufio.NewScanner(transform.NewReader(r, unicode.BOMOverride(unicode.UTF8.NewDecoder())))
	number := 1
	fail := func(format string, args ...any) ([]Interface, error) {
		return nil, policy.Problems{{File: name, Line: number, Message: fmt.Sprintf(format, args...)}}
	}
	for ; lines.Scan(); number++ {
		text, _, _ := strings.Cut(lines.Text(), "#")
		fields := strings.Fields(text)
		if len(fields) == 0 {
			continue
		}
		mode, err := loader.Auto, error(nil)
		if len(fields) > 1 {
			mode, err = ParseMode(strings.Join(fields[1:], " "))
		}
		switch {
		case err != nil:
			return fail("%v, and write one interface a line", err)
		case slices.ContainsFunc(interfaces, func(i Interface) bool { return i.Name == fields[0] }):
			return fail("%q is listed twice; remove one line", fields[0])
		case len(interfaces) == maxInterfaces:
			return fail("more than %d interfaces; list the devices below them instead", maxInterfaces)
		}
		interfaces = append(interfaces, Interface{fields[0], mode})
	}
	if err := lines.Err(); err != nil {
		return fail("cannot read the line: %v", err)
	}
	return interfaces, nil
}
