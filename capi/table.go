//go:build cgo

package main

import (
	"maps"
	"slices"
	"sync"
)

// A table maps integer keys, which C code can hold, to Go values. No key is used twice.
type table[T any] struct {
	mu     sync.RWMutex
	added  uint64
	values map[uint64]T
}

// firstKey is above null and above the numbers of NCCL's own operators.
const firstKey = 16

func (t *table[T]) add(value T) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values == nil {
		t.values = make(map[uint64]T)
	}
	key := firstKey + t.added
	t.values[key] = value
	t.added++
	return key
}

func (t *table[T]) get(key uint64) (T, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	value, ok := t.values[key]
	return value, ok
}

func (t *table[T]) all() []T {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Collect(maps.Values(t.values))
}

func (t *table[T]) remove(key uint64, what string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, ok := t.values[key]; !ok {
		return badArgument("the %s is unknown, or has been given up before", what)
	}
	delete(t.values, key)
	return nil
}

func (t *table[T]) removeAll(chosen func(T) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.values, func(_ uint64, value T) bool { return chosen(value) })
}
