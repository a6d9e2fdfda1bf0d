// Kvcache moves KV caches from prefill processes, which come and go, to a decode process.
//
//	go run ./examples/kvcache -listen 127.0.0.1:7000 &
//	go run ./examples/kvcache -dial 127.0.0.1:7000
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"hash/crc32"
	"log"
	"math/rand/v2"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/transfer"
)

const pages, batches = 2000, 3 // A request has one batch of pages, and a cache holds three.

var (
	size  = flag.Int("page", 32<<10, "bytes in a page")
	cache *transfer.Region
	load  = func(at int, b []byte) { copy(b, cache.Bytes()[at:]) }
	store = func(at int, b []byte) { copy(cache.Bytes()[at:], b) }
)

func main() {
	listen, dial := flag.String("listen", "127.0.0.1:0", "this process's address"), flag.String("dial", "", "prefill for this decode process")
	ctx, cfg, onGPU := context.Background(), transfer.Config{}, flag.Bool("gpu", false, "keep the cache on a GPU")
	if flag.Parse(); *onGPU {
		cfg.GPU = must(gpu.Select("", 0))
	}
	endpoint := must(transfer.Listen(ctx, *listen, &cfg))
	if bytes := batches * pages * *size; *onGPU {
		memory := must(cfg.GPU.AllocShared(bytes))
		cache = must(endpoint.RegisterGPU(memory.Span, transfer.Writable))
		load = func(at int, b []byte) { must(b, memory.Slice(at, len(b)).Read(b)) }
		store = func(at int, b []byte) { must(b, memory.Slice(at, len(b)).Write(b)) }
	} else {
		cache = must(endpoint.Alloc(bytes, transfer.Writable))
	}
	if *dial != "" {
		prefill(ctx, must(endpoint.Dial(ctx, *dial)))
	}
	fmt.Println("listening at", endpoint.Addr())
	free := make(chan int, batches)
	for i := range batches {
		free <- i * pages
	}
	for {
		go decode(ctx, must(endpoint.Accept(ctx)), <-free, free)
	}
}

// decode has a peer fill the batch of pages from first on, in a random order, again and again until it leaves.
func decode(ctx context.Context, peer *transfer.Peer, first int, free chan<- int) {
	batch, err := rand.Perm(pages), peer.Notify(ctx, cache.Descriptor())
	for i := range batch {
		batch[i] += first
	}
	for data := make([]byte, pages**size); err == nil && peer.Notify(ctx, must(json.Marshal(batch))) == nil; {
		var note []byte
		if note, err = peer.Receive(ctx); err == nil { // The notification comes behind all the pages.
			sum := crc32.NewIEEE()
			load(first**size, data)
			for _, index := range batch {
				must(sum.Write(data[(index-first)**size:][:*size]))
			}
			fmt.Printf("%s sent %s: %08x\n", peer.Addr(), note, sum.Sum32())
		}
	}
	free <- must(first, peer.Close()) // Once Close has returned, none of the peer's writes can land.
	fmt.Println(peer.Addr(), "has left")
}

// prefill computes the cache of a random prompt in pages of its own, and writes those to the ones that it is asked for.
func prefill(ctx context.Context, peer *transfer.Peer) {
	remote, data := must(peer.Open(ctx, must(peer.Receive(ctx)))), make([]byte, pages**size)
	for {
		prompt := fmt.Appendf(nil, "%032x", rand.Uint64())
		p := transfer.Pages{Size: *size, Notification: fmt.Appendf(nil, "prompt %s by %s", prompt, remote.Path())}
		must(p, json.Unmarshal(must(peer.Receive(ctx)), &p.Remote.Indexes))
		p.Local.Indexes = rand.Perm(pages)
		model := rand.NewChaCha8([32]byte(prompt))
		for _, index := range p.Local.Indexes {
			must(model.Read(data[index**size:][:*size]))
		}
		store(0, data)
		must(p, remote.Write(ctx, cache, p).Wait())
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
