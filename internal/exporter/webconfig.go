package exporter

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/prometheus/exporter-toolkit/web"
	"go.yaml.in/yaml/v4"
	"golang.org/x/sys/unix"
)

// readWebConfig returns an exporter-toolkit file with its certificates and key written into it,
// because the child could not open them. With no path it returns one that sets nothing.
func readWebConfig(path string) (_ []byte, err error) {
	if path == "" {
		return []byte{}, nil
	}
	defer func() {
		if err != nil {
			err = fmt.Errorf("web configuration %s: %w", path, err)
		}
	}()
	if err := web.Validate(path); err != nil {
		return nil, err
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var config struct {
		TLS  map[string]any       `yaml:"tls_server_config,omitempty"`
		Rest map[string]yaml.Node `yaml:",inline"`
	}
	if err := yaml.Unmarshal(text, &config); err != nil {
		return nil, err
	}
	for _, key := range []string{"cert", "key", "client_ca"} {
		file, _ := config.TLS[key+"_file"].(string)
		if file == "" {
			continue
		}
		if !filepath.IsAbs(file) {
			file = filepath.Join(filepath.Dir(path), file)
		}
		pem, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		if len(pem) == 0 { // inline, it would mean that none was set
			return nil, fmt.Errorf("%s is empty", file)
		}
		config.TLS[key] = string(pem)
		delete(config.TLS, key+"_file")
	}
	return yaml.Marshal(config)
}

// memoryFile returns a file that has no name and cannot be changed.
func memoryFile(content []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate("web-config", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("hand over the web configuration: %w", err)
	}
	file := os.NewFile(uintptr(fd), "web-config")
	if _, err = file.Write(content); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_GROW|unix.F_SEAL_SHRINK)
	}
	if err != nil {
		_ = file.Close()
		return nil, fmt.Errorf("hand over the web configuration: %w", err)
	}
	return file, nil
}
