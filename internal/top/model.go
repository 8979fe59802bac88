package top

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	tea "charm.land/bubbletea/v2"

	"github.com/weir-xdp/weir/internal/render"
)

// Each calls show with every interval's frame, until it returns false or ctx ends.
func Each(ctx context.Context, query Query, interval time.Duration, show func(*Frame) (more bool, err error)) error {
	sampler, err := NewSampler(query)
	if err != nil {
		return err
	}
	defer sampler.Close()
	ticker := time.NewTicker(interval / Steps)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		ended, err := sampler.Step()
		if err != nil {
			return err
		} else if !ended {
			continue
		}
		frame, err := sampler.Frame()
		if err != nil {
			return err
		}
		if more, err := show(frame); !more || err != nil {
			return err
		}
	}
}

// Run takes over a terminal until the user quits or ctx ends.
func Run(ctx context.Context, query Query, interval time.Duration, terminal io.Writer) error {
	sampler, err := NewSampler(query)
	if err != nil {
		return err
	}
	defer sampler.Close()
	m := &model{
		sampler: sampler, query: query, step: interval / Steps,
		screen: screen{width: 80, height: 24, colours: render.PaletteFor(terminal), cursor: -1},
	}
	const framesPerSecond = 15
	program := tea.NewProgram(m, tea.WithOutput(terminal), tea.WithFPS(framesPerSecond), tea.WithoutSignalHandler())
	defer context.AfterFunc(ctx, program.Quit)()
	_, err = program.Run()
	return errors.Join(m.err, err)
}

type stepMsg struct{}

type model struct {
	sampler *Sampler
	query   Query
	step    time.Duration
	screen  screen
	frame   *Frame // nil until the first interval has ended
	drawn   string
	typing  bool
	paused  bool
	err     error
}

func (m *model) Init() tea.Cmd {
	m.drawn = "weir: measuring…"
	return m.nextStep()
}

func (m *model) nextStep() tea.Cmd {
	return tea.Every(m.step, func(time.Time) tea.Msg { return stepMsg{} })
}

func (m *model) Update(msg tea.Msg) (tea.Model, tea.Cmd) {
	var next tea.Cmd
	query, fresh := m.query, false
	switch msg := msg.(type) {
	case stepMsg:
		next = m.nextStep()
		if fresh, m.err = m.sampler.Step(); m.err == nil && (!fresh || m.paused) {
			return m, next
		}
	case tea.WindowSizeMsg:
		m.screen.width, m.screen.height = max(msg.Width, 1), max(msg.Height, 1)
	case tea.PasteMsg:
		if m.typing {
			m.query.Filter += msg.Content
		}
	case tea.KeyPressMsg:
		next = m.press(msg)
	}
	if m.query != query {
		m.err, m.screen.cursor, m.paused, fresh = m.sampler.Ask(m.query), -1, false, m.sampler.Ready()
	}
	if fresh && m.err == nil {
		m.frame, m.err = m.sampler.Frame()
	}
	if m.err != nil {
		return m, tea.Quit
	}
	if m.frame != nil {
		_, rows := m.screen.selectable(m.frame)
		m.screen.cursor = max(-1, min(m.screen.cursor, rows-1))
		m.drawn = m.screen.draw(m.frame, m.footer())
	}
	return m, next
}

func (m *model) press(key tea.KeyPressMsg) tea.Cmd {
	switch name := key.String(); {
	case name == "ctrl+c":
		return tea.Quit
	case name == "ctrl+z":
		return tea.Suspend
	case name == "esc":
		m.typing, m.query.Filter, m.screen.cursor = false, "", -1
	case m.typing && name == "enter":
		m.typing = false
	case m.typing && name == "backspace":
		letters := []rune(m.query.Filter)
		m.query.Filter = string(letters[:max(0, len(letters)-1)])
	case m.typing:
		m.query.Filter += key.Text
	case name == "q":
		return tea.Quit
	case name == "/":
		m.typing = true
	case name == "s":
		m.query.Order = Orders[(slices.Index(Orders, m.query.Order)+1)%len(Orders)]
	case name == "tab":
		m.screen.page, m.screen.cursor = (m.screen.page+1)%pages, -1
	case name == "space" || name == "p":
		m.paused = !m.paused
	case name == "down" || name == "j":
		m.screen.cursor++
	case name == "up" || name == "k":
		m.screen.cursor--
	}
	return nil
}

func (m *model) footer() string {
	key := m.screen.colours.Bold
	filter := render.Line(m.query.Filter)
	if m.typing {
		return fmt.Sprintf("address, prefix or rule: %s█  %s keep  %s clear", filter, key("enter"), key("esc"))
	}
	if filter != "" {
		filter = " " + m.screen.colours.Warn(filter)
	}
	pause := "pause"
	if m.paused {
		pause = m.screen.colours.Warn("paused")
	}
	return fmt.Sprintf("%s quit  %s sort: %s  %s filter%s  %s view  %s details  %s %s",
		key("q"), key("s"), m.query.Order, key("/"), filter, key("tab"), key("↑↓"), key("p"), pause)
}

func (m *model) View() tea.View {
	view := tea.NewView(m.drawn)
	view.AltScreen = true
	return view
}
