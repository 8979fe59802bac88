// Package fleet holds a per_source limit across hosts, and spreads bans, through Redis or Valkey.
//
// Packets never wait for the store. It holds one token bucket for each heavy source, which every host
// pays into what the source took there. While that bucket is overdrawn, each host takes tokens out of
// the source's local bucket, more the deeper the overdraft. docs/fleet.md has the reasoning.
package fleet

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"
)

// Options name a fleet and its store.
type Options struct {
	URL          string
	Name         string
	Password     string // unless the URL or PasswordFile has one
	PasswordFile string
	// For rediss://. Without a CAFile the system's authorities are trusted.
	CAFile, CertFile, KeyFile string
}

// Target is checked Options.
type Target struct {
	options          Options
	scheme           string
	network, address string
	database         int
	user, password   string // from the URL
}

var validName = regexp.MustCompile(`^[A-Za-z0-9._-]{1,64}$`)

// errURL does not repeat the URL, which may hold a password.
var errURL = errors.New("cannot read the fleet's URL; write redis://HOST[:PORT][/DB], rediss://HOST[:PORT][/DB] or unix:///PATH[?db=DB]")

// ParseTarget checks options. It reads no files and makes no connection.
func ParseTarget(options Options) (*Target, error) {
	if !validName.MatchString(options.Name) {
		return nil, fmt.Errorf("%q is no name for a fleet; use up to 64 letters, digits, dots, dashes and underscores", options.Name)
	}
	u, err := url.Parse(strings.TrimSpace(options.URL))
	if err != nil || u.Fragment != "" || u.Opaque != "" {
		return nil, errURL
	}
	t := &Target{options: options, scheme: u.Scheme, user: u.User.Username()}
	t.password, _ = u.User.Password()
	database, named := strings.CutPrefix(u.RawQuery, "db=")
	switch {
	case u.RawQuery != "" && !named:
		return nil, errURL
	case u.Scheme == "unix" && u.Host == "" && len(u.Path) > 1:
		t.network, t.address = "unix", u.Path
	case (u.Scheme == "redis" || u.Scheme == "rediss") && u.Hostname() != "":
		port := cmp.Or(u.Port(), "6379")
		path := strings.Trim(u.Path, "/")
		if _, err := strconv.ParseUint(port, 10, 16); err != nil || named && path != "" {
			return nil, errURL
		}
		t.network, t.address, database = "tcp", net.JoinHostPort(u.Hostname(), port), cmp.Or(path, database)
	default:
		return nil, errURL
	}
	if t.database, err = strconv.Atoi(cmp.Or(database, "0")); err != nil || t.database < 0 {
		return nil, errURL
	}
	if options.CAFile+options.CertFile+options.KeyFile != "" && t.scheme != "rediss" {
		return nil, errors.New("certificates are given, but the fleet's URL does not use TLS; start it with rediss://")
	}
	if (options.CertFile == "") != (options.KeyFile == "") {
		return nil, errors.New("a client certificate needs both --fleet-cert and --fleet-key")
	}
	return t, nil
}

// String returns the store's URL without its user and password.
func (t *Target) String() string {
	switch {
	case t.database == 0:
		return t.scheme + "://" + t.address
	case t.network == "unix":
		return fmt.Sprintf("unix://%s?db=%d", t.address, t.database)
	default:
		return fmt.Sprintf("%s://%s/%d", t.scheme, t.address, t.database)
	}
}

// PasswordInURL reports whether the URL holds a password.
func (t *Target) PasswordInURL() bool { return t.password != "" }

// Login is what it takes to speak to the store over an open connection.
type Login struct {
	User, Password string
	Database       int
	ServerName     string // set for TLS
	CA, Cert, Key  []byte
}

// login reads the files again for each connection, so they can be replaced.
func (t *Target) login() (login Login, err error) {
	read := func(path string) []byte {
		if path == "" || err != nil {
			return nil
		}
		var content []byte
		if content, err = os.ReadFile(path); err == nil && strings.TrimSpace(string(content)) == "" {
			err = fmt.Errorf("%s is empty", path)
		}
		return content
	}
	o := t.options
	saved := strings.TrimRight(strings.TrimPrefix(string(read(o.PasswordFile)), "\uFEFF"), "\r\n")
	login = Login{User: t.user, Password: cmp.Or(saved, t.password, o.Password), Database: t.database}
	if login.Password == "" { // redis://PASSWORD@host, as redis-cli reads it
		login.User, login.Password = "", t.user
	}
	if t.scheme == "rediss" {
		login.ServerName, _, _ = net.SplitHostPort(t.address)
		login.CA, login.Cert, login.Key = read(cmp.Or(o.CAFile, os.Getenv("SSL_CERT_FILE"))), read(o.CertFile), read(o.KeyFile)
	}
	if err == nil {
		_, err = login.tlsConfig()
	}
	return login, err
}

func (l *Login) tlsConfig() (*tls.Config, error) {
	config := &tls.Config{ServerName: l.ServerName, MinVersion: tls.VersionTLS12}
	if l.CA != nil {
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(l.CA) {
			return nil, errors.New("the fleet's CA file holds no PEM certificate")
		}
	}
	if l.Cert != nil {
		pair, err := tls.X509KeyPair(l.Cert, l.Key)
		if err != nil {
			return nil, fmt.Errorf("the fleet's client certificate: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
