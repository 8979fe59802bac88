// Package guard keeps operators from locking themselves out: it finds the
// addresses that they depend on and refuses a change that would block one.
package guard

import (
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/weir-xdp/weir/pkg/loader"
)

// Role is why an address matters, worded to follow it in a sentence.
type Role string

// The roles.
const (
	SSH      Role = "your SSH client"
	Gateway  Role = "a gateway of this host"
	Resolver Role = "a DNS resolver of this host"
)

// Peer is an address whose loss would lock the operator out.
type Peer struct {
	Addr netip.Addr
	Role Role
}

// Peers returns the operator's SSH client, the gateways and the resolvers.
// An address appears once for each of its roles, and loopback never does.
func Peers() ([]Peer, error) {
	gateways, err := loader.Gateways()
	if err != nil {
		return nil, fmt.Errorf("find the gateways: %w", err)
	}
	nameservers, err := resolvers(resolverFiles)
	if err != nil {
		return nil, fmt.Errorf("find the resolvers: %w", err)
	}
	return slices.Concat(
		inRole(SSH, sshClients(os.Environ(), os.Getppid())),
		inRole(Gateway, gateways),
		inRole(Resolver, nameservers),
	), nil
}

func inRole(role Role, addrs []netip.Addr) []Peer {
	var peers []Peer
	for _, addr := range addrs {
		// Packets carry neither zones nor mapped addresses.
		peer := Peer{addr.Unmap().WithZone(""), role}
		if !peer.Addr.IsLoopback() && !peer.Addr.IsUnspecified() && !slices.Contains(peers, peer) {
			peers = append(peers, peer)
		}
	}
	return peers
}

// Change is a new policy or new bans, as questions about an address.
// A nil function answers no.
type Change struct {
	Verb    string                // "deny" or "ban"
	Blocks  func(netip.Addr) bool // the change blocks it
	Already func(netip.Addr) bool // it was blocked before, and not allowed
	Allowed func(netip.Addr) bool // allow covers it after the change
}

// ErrLockOut is what every error from Check wraps.
var ErrLockOut = errors.New("that could lock you out")

// Check refuses a change that newly blocks any of the peers.
func Check(peers []Peer, change Change) error {
	var lost []string
	for _, peer := range peers {
		holds := func(question func(netip.Addr) bool) bool { return question != nil && question(peer.Addr) }
		if holds(change.Blocks) && !holds(change.Allowed) && !holds(change.Already) {
			lost = append(lost, fmt.Sprintf("%s (%s)", peer.Addr, peer.Role))
		}
	}
	if len(lost) == 0 {
		return nil
	}
	const most = 8
	if len(lost) > most {
		lost = append(lost[:most], fmt.Sprintf("%d more", len(lost)-most))
	}
	return fmt.Errorf("refusing to %s %s: %w; leave it out, add it to allow in the policy, or use --force",
		change.Verb, strings.Join(lost, " and "), ErrLockOut)
}

// Within tells which of the peers lie in any of the prefixes, for a Change.
// It reads the prefixes once and keeps none.
func Within(peers []Peer, prefixes iter.Seq[netip.Prefix]) func(netip.Addr) bool {
	outside := make([]netip.Addr, len(peers))
	for i, peer := range peers {
		outside[i] = peer.Addr
	}
	slices.SortFunc(outside, netip.Addr.Compare)
	inside := map[netip.Addr]bool{}
	for prefix := range prefixes {
		i, _ := slices.BinarySearchFunc(outside, prefix.Masked().Addr(), netip.Addr.Compare)
		for i < len(outside) && prefix.Contains(outside[i]) {
			inside[outside[i]] = true
			outside = slices.Delete(outside, i, i+1)
		}
	}
	return func(addr netip.Addr) bool { return inside[addr] }
}
