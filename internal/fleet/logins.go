package fleet

import (
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/weir-xdp/weir/internal/guard"
)

const loginRole guard.Role = "logged in over SSH"

// sshLogins returns the clients of the SSH sessions in this network namespace. A service has no login
// of its own to protect, so it protects them all. Only a client that has authenticated has a session,
// so one that is guessing passwords can be banned.
func sshLogins() (peers []guard.Peer) {
	own, _ := os.Readlink("/proc/thread-self/ns/net")
	processes, _ := procfs.AllProcs() // any of them may end meanwhile
	stats := map[int]procfs.ProcStat{}
	for _, process := range processes {
		stats[process.PID], _ = process.Stat()
	}
	for _, process := range processes {
		if !slices.Contains([]string{"sshd", "sshd-session", "dropbear"}, stats[stats[process.PID].PPID].Comm) {
			continue
		}
		if namespace, _ := os.Readlink("/proc/" + strconv.Itoa(process.PID) + "/ns/net"); namespace != own {
			continue
		}
		environment, _ := process.Environ()
		for _, variable := range environment {
			connection, found := strings.CutPrefix(variable, "SSH_CONNECTION=")
			client, _, _ := strings.Cut(connection, " ")
			if addr, err := netip.ParseAddr(client); found && err == nil {
				peers = append(peers, guard.Peer{Addr: addr.Unmap().WithZone(""), Role: loginRole})
			}
		}
	}
	return peers
}
