package bench

import (
	"errors"
	"fmt"
	"image/color"
	"io"
	"math"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgimg"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/bytesize"
	"github.com/ibchan/ibchan/internal/fault"
)

// A curve is one library's rows for a type and an operator.
type curve struct {
	name            string
	colour          color.Color
	peer            bool
	time, bandwidth plotter.XYs
}

const maxLegend = 12

// Plot draws out-of-place time and bandwidth against size, in the format "png"
// or "svg". Another format, or a report with nothing to draw, is [ibchan.ErrInvalid].
func (r *Report) Plot(w io.Writer, format string) error {
	const width, height, margin = 12 * vg.Inch, 5 * vg.Inch, vg.Inch / 8
	var canvas vg.CanvasWriterTo
	switch format {
	case "png":
		canvas = vgimg.PngCanvas{Canvas: vgimg.NewWith(vgimg.UseWH(width, height), vgimg.UseDPI(120))}
	case "svg":
		canvas = vgsvg.New(width, height)
	default:
		return fault.New(ibchan.ErrInvalid, "unknown plot format %q: use png or svg", format)
	}
	curves := r.curves()
	if len(curves) == 0 {
		return fault.New(ibchan.ErrInvalid, "there is nothing to plot: no row has any bytes")
	}
	times, rates := newPanel("time of a call (µs)"), newPanel("bus bandwidth (GB/s)")
	if r.Ranks == 1 {
		rates.Y.Label.Text = "bandwidth (GB/s)"
	}
	for _, c := range curves {
		if err := errors.Join(c.draw(times, c.time, len(curves) <= maxLegend), c.draw(rates, c.bandwidth, false)); err != nil {
			return err
		}
	}
	times.Y.Scale, times.Y.Tick.Marker = plot.LogScale{}, plot.LogTicks{Prec: -1}
	times.Y.Min, times.Y.Max = math.Pow(10, math.Floor(math.Log10(times.Y.Min))), math.Pow(10, math.Floor(math.Log10(times.Y.Max))+1)
	rates.Y.Min, rates.Y.Max = 0, rates.Y.Max*1.05

	page := draw.New(canvas)
	page.FillPolygon(color.White, []vg.Point{{}, {X: width}, {X: width, Y: height}, {Y: height}})
	page.FillText(times.Title.TextStyle, vg.Point{X: width / 2, Y: height - margin}, r.title())
	tiles := draw.Tiles{Rows: 1, Cols: 2, PadTop: 5 * margin, PadBottom: margin, PadLeft: margin, PadRight: 2 * margin, PadX: 3 * margin}
	for i, p := range []*plot.Plot{times, rates} {
		p.X.Min, p.X.Max = p.X.Min/1.5, p.X.Max*1.5 // A log axis needs a range even for one size.
		p.Draw(tiles.At(page, i, 0))
	}
	_, err := canvas.WriteTo(w)
	return err
}

func (r *Report) title() string {
	title := fmt.Sprintf("%s, %s, %s memory, over %s\n%s", r.Collective, counted(r.Ranks, "rank", "s"), r.Memory, r.path(), r.hardware())
	if r.Modelled {
		title += "; " + modelWarning
	}
	return title
}

func (r *Report) curves() []*curve {
	var curves []*curve
	add := func(library string, peer bool, row Row, micros float64) {
		if row.Bytes <= 0 || micros <= 0 {
			return
		}
		name := library + ", " + row.Type
		if row.Op != string(noOp) {
			name += " " + row.Op
		}
		i := slices.IndexFunc(curves, func(c *curve) bool { return c.name == name })
		if i < 0 {
			i = len(curves)
			curves = append(curves, &curve{name: name, peer: peer, colour: plotutil.DarkColors[(i+2)%len(plotutil.DarkColors)]})
		}
		rate := row.BusBW
		if r.Ranks == 1 {
			rate = row.AlgBW
		}
		c := curves[i]
		c.time = append(c.time, plotter.XY{X: float64(row.Bytes), Y: micros})
		c.bandwidth = append(c.bandwidth, plotter.XY{X: float64(row.Bytes), Y: rate * row.Micros / micros})
	}
	ours := "ibchan"
	if r.Peer == string(IBRC) {
		ours = r.transport()
	}
	for _, row := range r.Rows {
		add(ours, false, row, row.Micros)
		add(r.Peer, true, row, row.PeerMicros)
	}
	return curves
}

func (c *curve) draw(p *plot.Plot, points plotter.XYs, legend bool) error {
	line, marks, err := plotter.NewLinePoints(points)
	if err != nil {
		return err
	}
	line.Color, line.Width, marks.Color, marks.Shape = c.colour, 1.5, c.colour, draw.CircleGlyph{}
	if c.peer {
		line.Dashes, marks.Shape = []vg.Length{4, 3}, draw.SquareGlyph{}
	}
	p.Add(line, marks)
	if legend {
		p.Legend.Add(c.name, line, marks)
	}
	return nil
}

func newPanel(label string) *plot.Plot {
	p := plot.New()
	p.X.Label.Text, p.Y.Label.Text = "size", label
	p.X.Scale, p.X.Tick.Marker = plot.LogScale{}, plot.TickerFunc(sizeTicks)
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs = true, true, 8
	grid := plotter.NewGrid()
	grid.Horizontal.Color, grid.Vertical.Color = color.Gray{Y: 225}, color.Gray{Y: 225}
	p.Add(grid)
	return p
}

// sizeTicks marks the powers of two, and names about eight of them.
func sizeTicks(low, high float64) (ticks []plot.Tick) {
	first, last := max(int(math.Ceil(math.Log2(low))), 0), int(math.Log2(high))
	for e := first; e <= last; e++ {
		tick := plot.Tick{Value: math.Ldexp(1, e)}
		if (e-first)%((last-first)/8+1) == 0 {
			tick.Label = bytesize.Format(1 << e)
		}
		ticks = append(ticks, tick)
	}
	return ticks
}
