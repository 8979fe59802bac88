package guard

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
)

var (
	sshServers = []string{"sshd", "sshd-session", "dropbear"}
	// A multiplexer's server outlives the login that started it, so its
	// environment may be stale. The operator is behind one of its clients.
	multiplexerClients = map[string]string{"tmux: server": "tmux: client", "screen": "screen", "SCREEN": "screen"}
)

// sshClients looks in the environment and then in the ancestors', since sudo
// and su clear it. Processes that have gone or are hidden tell it nothing.
func sshClients(environment []string, parent int) []netip.Addr {
	s := search{visited: map[int]bool{}}
	s.climb(parent, s.readEnvironment(environment))
	return s.found
}

type search struct {
	found   []netip.Addr
	visited map[int]bool
}

func (s *search) readEnvironment(environment []string) (found bool) {
	for _, variable := range environment {
		name, value, _ := strings.Cut(variable, "=")
		if name != "SSH_CONNECTION" && name != "SSH_CLIENT" {
			continue
		}
		client, _, _ := strings.Cut(strings.TrimSpace(value), " ")
		if addr, err := netip.ParseAddr(client); err == nil {
			s.found, found = append(s.found, addr), true
		}
	}
	return found
}

// climb goes from a process up to its login. known says that an environment
// has named the client, which spares reading the host's whole socket table.
func (s *search) climb(pid int, known bool) {
	for pid > 0 && !s.visited[pid] {
		s.visited[pid] = true
		process, err := procfs.NewProc(pid)
		if err != nil {
			return
		}
		stat, err := process.Stat()
		if err != nil {
			return
		}
		if slices.Contains(sshServers, stat.Comm) {
			if !known {
				s.found = append(s.found, connectedTo(process)...)
			}
			return // above is whoever started the server
		}
		environment, _ := process.Environ()
		known = s.readEnvironment(environment) || known
		if client, ok := multiplexerClients[stat.Comm]; ok {
			for _, attached := range sameUsersProcesses(process, client) {
				s.climb(attached, false)
			}
		}
		pid = stat.PPID
	}
}

func sameUsersProcesses(like procfs.Proc, name string) []int {
	owner, err := like.NewStatus()
	if err != nil {
		return nil
	}
	all, _ := procfs.AllProcs()
	var pids []int
	for _, process := range all {
		if comm, _ := process.Comm(); comm != name {
			continue
		}
		if status, err := process.NewStatus(); err == nil && status.UIDs[0] == owner.UIDs[0] {
			pids = append(pids, process.PID)
		}
	}
	return pids
}

// connectedTo returns the far ends of a process's TCP connections.
func connectedTo(process procfs.Proc) []netip.Addr {
	files, _ := process.FileDescriptorTargets()
	namespace, err := procfs.NewFS(fmt.Sprint("/proc/", process.PID))
	if err != nil {
		return nil
	}
	v4, _ := namespace.NetTCP()  //nolint:staticcheck // netlink would see our namespace, not the server's
	v6, _ := namespace.NetTCP6() //nolint:staticcheck // likewise
	var addrs []netip.Addr
	for _, socket := range append(v4, v6...) {
		if addr, ok := netip.AddrFromSlice(socket.RemAddr); ok && slices.Contains(files, fmt.Sprintf("socket:[%d]", socket.Inode)) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
