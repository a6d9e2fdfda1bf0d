package ibchan

import (
	"cmp"
	"net"
	"os"
	"strconv"
	"unicode/utf8"

	"github.com/ibchan/ibchan/internal/bootstrap"
)

const maxHostID = 255

func (cfg *Config) resolveHost() error {
	if cfg.HostOf != nil {
		cfg.hostID = cfg.HostOf(cfg.Rank)
	}
	cfg.hostID = cmp.Or(cfg.hostID, os.Getenv("IBCHAN_HOSTID"), os.Getenv("NCCL_HOSTID"))
	if len(cfg.hostID) > maxHostID || !utf8.ValidString(cfg.hostID) {
		return invalidConfig("the host id from HostOf, IBCHAN_HOSTID or NCCL_HOSTID is %.40q; it must be UTF-8 of up to %d bytes", cfg.hostID, maxHostID)
	}
	return nil
}

func (cfg *Config) resolvePlace() error {
	if cfg.Size == 0 && cfg.Rank == 0 && cfg.AllGather == nil {
		if err := cfg.placeFromEnvironment(); err != nil {
			return err
		}
	}
	switch {
	case cfg.Size < 1 || cfg.Size > bootstrap.MaxRanks:
		return invalidConfig("Size is %d; it must be from 1 to %d", cfg.Size, bootstrap.MaxRanks)
	case cfg.Rank < 0 || cfg.Rank >= cfg.Size:
		return invalidConfig("Rank is %d; it must be from 0 to %d", cfg.Rank, cfg.Size-1)
	case cfg.AllGather != nil && cfg.Addr != "":
		return invalidConfig("Addr and AllGather are both set; choose one")
	case cfg.AllGather != nil || cfg.Size == 1:
		return nil
	}
	if cfg.Addr = cmp.Or(cfg.Addr, os.Getenv("IBCHAN_ADDR")); cfg.Addr == "" {
		return invalidConfig("%d ranks need a place to meet: set Addr or IBCHAN_ADDR to rank 0's host:port", cfg.Size)
	}
	if _, _, err := net.SplitHostPort(cfg.Addr); err != nil {
		return invalidConfig("Addr or IBCHAN_ADDR is %q; it must be rank 0's host:port", cfg.Addr)
	}
	if len(cfg.Secret) == 0 {
		cfg.Secret = []byte(os.Getenv("IBCHAN_SECRET"))
	}
	if len(cfg.Secret) == 0 {
		return invalidConfig("the job has no secret: set Secret or IBCHAN_SECRET to the same value on every rank")
	}
	return nil
}

func (cfg *Config) placeFromEnvironment() error {
	var rank, size *int
	for _, v := range []struct {
		name  string
		value **int
	}{{"IBCHAN_RANK", &rank}, {"IBCHAN_SIZE", &size}, {"IBCHAN_LOCAL_RANK", &cfg.localRank}} {
		text := os.Getenv(v.name)
		if text == "" {
			continue
		}
		n, err := strconv.Atoi(text)
		if err != nil || n < 0 {
			return invalidConfig("%s is %q; it must be a whole number", v.name, text)
		}
		*v.value = &n
	}
	switch {
	case rank == nil && size == nil:
		cfg.Size = 1
	case rank == nil:
		return invalidConfig("IBCHAN_SIZE is set but IBCHAN_RANK is not")
	case size == nil:
		return invalidConfig("IBCHAN_RANK is set but IBCHAN_SIZE is not")
	default:
		cfg.Rank, cfg.Size = *rank, *size
	}
	return nil
}
