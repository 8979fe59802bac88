package devices_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/weir-xdp/weir/internal/frame"
	"github.com/weir-xdp/weir/internal/testbed"
	"github.com/weir-xdp/weir/internal/testbed/kerneltest"
	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/stats"
	"github.com/weir-xdp/weir/test/rig"
)

const segmentPayload = 1000

// sendMerged sends UDP segments that cross the veth as one packet. It returns the size of each one's frame.
func sendMerged(t *testing.T, pair *testbed.Pair, to netip.Addr, segments int) uint64 {
	control := make([]byte, unix.CmsgSpace(2))
	header := (*unix.Cmsghdr)(unsafe.Pointer(&control[0]))
	header.Level, header.Type = unix.SOL_UDP, unix.UDP_SEGMENT
	header.SetLen(unix.CmsgLen(2))
	binary.NativeEndian.PutUint16(control[unix.CmsgLen(0):], segmentPayload)
	kerneltest.Must(t, pair.Client.Do(func() error {
		conn, err := net.ListenUDP("udp", nil)
		if err != nil {
			return err
		}
		defer conn.Close()
		_, _, err = conn.WriteMsgUDPAddrPort(make([]byte, segments*segmentPayload), control, netip.AddrPortFrom(to, frame.DefaultPort))
		return err
	}))
	return uint64(len(frame.Spec{Src: to, Dst: to, Payload: make([]byte, segmentPayload)}.Bytes()))
}

func TestMergedUDPIsChargedAsItsSegments(t *testing.T) {
	pair := kerneltest.Pair(t)
	received := kerneltest.Sink(t, pair.Host.Namespace)
	limiter := rig.Protect(t, pair, loader.TC, rig.OneRule(fmt.Sprintf(
		"match: {port: 9000, length: [%d, %d]}, per_source: {rate: 1/hour, burst: 100}", segmentPayload+28, segmentPayload+48)))
	arrived, err := pair.Arrived()
	kerneltest.Must(t, err)
	var want stats.Totals
	for _, to := range []netip.Addr{pair.Host.IPv4, pair.Host.IPv6} {
		for _, verdict := range []stats.Verdict{stats.Passed, stats.Passed, stats.Dropped} {
			want.Add(verdict, stats.Count{Packets: 40, Bytes: 40 * sendMerged(t, pair, to, 40)})
		}
	}
	wantCounted(t, limiter, want)
	if got := received(testbed.Others); got != want.Passed.Packets {
		t.Errorf("%d datagrams were delivered, want %d", got, want.Passed.Packets)
	}
	if now, err := pair.Arrived(); err != nil || now-arrived != 6 {
		t.Errorf("the segments crossed as %d packets, want 6: %v", now-arrived, err)
	}
}

func TestMergedTCPIsChargedAsItsSegments(t *testing.T) {
	for name, byReceiver := range map[string]bool{"never split": false, "merged by the receiver": true} {
		t.Run(name, func(t *testing.T) {
			pair := kerneltest.Pair(t)
			if byReceiver {
				kerneltest.Must(t, rig.MergeOnArrival(pair))
			}
			limiter := rig.Protect(t, pair, loader.TC, rig.OneRule("match: {protocol: tcp}"))
			client, server, err := rig.Connect(pair.Client.Namespace, pair.Host.Namespace, netip.AddrPortFrom(pair.Host.IPv4, 80))
			kerneltest.Must(t, err)
			defer client.Close()
			defer server.Close()
			chunk := make([]byte, 32<<10)
			for range 20 {
				_, writeErr := client.Write(chunk)
				deadlineErr := server.SetReadDeadline(time.Now().Add(rig.Patience))
				_, readErr := io.ReadFull(server, chunk)
				kerneltest.Must(t, errors.Join(writeErr, deadlineErr, readErr))
			}
			kerneltest.Must(t, pair.Settle())

			sent, err := rig.TCPInfo(client)
			kerneltest.Must(t, err)
			const headers, moreInSYN = 66, 8
			segments := uint64(sent.Segs_out)
			wantCounted(t, limiter, stats.Totals{Passed: stats.Count{Packets: segments, Bytes: sent.Bytes_sent + segments*headers + moreInSYN}})
			// The IP layer counts its deliveries after merging.
			if merged := ipDeliveries(t, pair.Host.Namespace); merged > segments/2 {
				t.Errorf("%d segments arrived as %d packets, so few were merged", segments, merged)
			}
		})
	}
}

func ipDeliveries(t *testing.T, namespace *testbed.Namespace) uint64 {
	var snmp procfs.ProcSnmp
	kerneltest.Must(t, namespace.Do(func() error {
		thread, err := procfs.NewProc(unix.Gettid())
		if err == nil {
			snmp, err = thread.Snmp()
		}
		return err
	}))
	return uint64(*snmp.InDelivers)
}

// A bridge has no native XDP, and gets what its ports have merged.
func TestTheFallbackModeChargesSegments(t *testing.T) {
	pair := kerneltest.Pair(t)
	enslave(t, pair, "br0", "bridge")
	limiter := rig.Attach(t, pair.Host.Namespace, loader.Auto, rig.OneRule("match: {port: 9000}"), "br0")
	size := sendMerged(t, pair, pair.Host.IPv4, 40)
	wantCounted(t, limiter, stats.Totals{Passed: stats.Count{Packets: 40, Bytes: 40 * size}})
}
