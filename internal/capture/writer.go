package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/weir-xdp/weir/pkg/loader"
	"github.com/weir-xdp/weir/pkg/policy"
)

// Create opens a file that only its owner can read, and empties it. It follows no symbolic link,
// since root often writes captures to /tmp.
func Create(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|syscall.O_NOFOLLOW, 0o600)
	if errors.Is(err, syscall.ELOOP) {
		return nil, fmt.Errorf("%s is a symbolic link; name the file itself, or - for standard output", path)
	} else if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil && info.Mode().IsRegular() {
		if err = file.Chmod(0o600); err == nil {
			err = file.Truncate(0)
		}
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

// Tally counts the packets that a recording wanted.
type Tally struct{ Written, Lost uint64 }

// Record writes a capture's packets as pcapng until ctx ends or, unless it is 0, count are written.
// The output is flushed whenever no packet is waiting.
func Record(ctx context.Context, from *loader.Capture, to io.Writer, count uint64) (tally Tally, err error) {
	const idle = 100 * time.Millisecond
	w := &writer{to: to, began: time.Now(), ids: map[loader.Device]int{}}
	for _, device := range from.Devices() {
		if _, err := w.idOf(device); err != nil {
			return tally, err
		}
	}
	for wait := time.Duration(0); err == nil && (count == 0 || tally.Written < count); {
		stopped := ctx.Err() != nil
		if stopped {
			from.Stop()
			wait = 0
		}
		var packet loader.Captured
		var ok bool
		if packet, ok, err = from.Next(wait); ok {
			if wait, err = 0, w.write(&packet); err == nil {
				tally.Written++
			}
		} else if stopped {
			break
		} else if err == nil {
			wait, err = idle, w.flush()
		}
	}
	from.Stop()
	lost, lostErr := from.Lost()
	tally.Lost = lost
	return tally, cmp.Or(err, lostErr, w.finish(tally))
}

type writer struct {
	to    io.Writer
	file  *pcapgo.NgWriter // begun with the first interface
	began time.Time
	ids   map[loader.Device]int
}

func (w *writer) idOf(device loader.Device) (id int, err error) {
	if id, known := w.ids[device]; known {
		return id, nil
	}
	description := pcapgo.NgInterface{Name: device.Name, LinkType: layers.LinkTypeEthernet}
	if device.RawIP {
		description.LinkType = layers.LinkTypeRaw
	}
	if w.file == nil {
		section := pcapgo.NgSectionInfo{Application: "weir capture"}
		w.file, err = pcapgo.NewNgWriterInterface(w.to, description, pcapgo.NgWriterOptions{SectionInfo: section})
	} else {
		id, err = w.file.AddInterface(description)
	}
	w.ids[device] = id
	return id, err
}

func (w *writer) write(packet *loader.Captured) error {
	id, err := w.idOf(packet.Device)
	if err != nil {
		return err
	}
	info := gopacket.CaptureInfo{Timestamp: packet.Time, CaptureLength: len(packet.Data), Length: packet.Length, InterfaceIndex: id}
	// The rule comes last, so that its name cannot pass for another field.
	comment := "verdict=" + string(packet.Verdict) + " reason=" + string(packet.Reason) + " rule=" + policy.Printable(packet.Rule)
	return w.file.WritePacketWithOptions(info, packet.Data, pcapgo.NgPacketOptions{Comments: []string{comment}})
}

func (w *writer) flush() error {
	if w.file == nil {
		return nil
	}
	return w.file.Flush()
}

// finish records the losses, which are not known by interface, under the first one.
func (w *writer) finish(tally Tally) error {
	if w.file == nil {
		return nil
	}
	now := time.Now()
	err := w.file.WriteInterfaceStats(0, pcapgo.NgInterfaceStatistics{
		LastUpdate: now, StartTime: w.began, EndTime: now,
		PacketsReceived: tally.Written + tally.Lost, PacketsDropped: tally.Lost,
	})
	return cmp.Or(err, w.flush())
}
