package reduce

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ibchan/ibchan/internal/dtype"
)

func TestNarrowThenWiden(t *testing.T) {
	// There are enough for a vector and a rest. The last two are ties, in bfloat16 and in float16.
	values := []float32{0, 1, -2, 0.5, 3, -96, 256, 0.125, 1 + 3.0/256, 1 + 1.0/2048}
	for typ, ties := range map[Type][]float32{dtype.BFloat16: {1 + 4.0/256, 1}, dtype.Float16: {1 + 3.0/256, 1}, dtype.Float32: values[8:]} {
		narrow, wide := make([]byte, len(values)*typ.Size()), make([]float32, len(values))
		Narrow(narrow, values, typ)
		Widen(wide, narrow, typ)
		assert.Equal(t, append(values[:8:8], ties...), wide, typ)
	}
}
