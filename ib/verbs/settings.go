package verbs

// Settings choose the ports and tune the queue pairs. A field that is unset takes its
// value from the variable IBCHAN_IB_name, then from NCCL_IB_name, with the name given
// below. Numbers there may be decimal, octal or hexadecimal, as in C.
//
// In a pointer field or its variable, -1 asks for the default, whatever the
// variables after it say.
type Settings struct {
	// HCA (HCA) limits the ports to a comma-separated list of device[:port]. A name
	// is a prefix, so mlx5_1 also matches mlx5_10, unless the list starts with "=".
	// A "^" before all else excludes the list. A device that is named in full must
	// be up.
	HCA string
	// GIDIndex (GID_INDEX) is the entry of a RoCE port's GID table to send from. By
	// default each rank finds its own: RoCE v2 before v1, IPv4 before IPv6, and
	// never a link-local one. InfiniBand ports ignore it.
	GIDIndex *int
	// TrafficClass (TC) is from 0, the default, to 255. On RoCE it is four times
	// the DSCP, plus the ECN bits.
	TrafficClass *int
	// ServiceLevel (SL) is from 0, the default, to 15.
	ServiceLevel *int
	// PartitionKey (PKEY_VALUE) is a key, such as 0x8001, to find in the port's
	// table; its membership bit is ignored. The variable PKEY gives an index into
	// that table instead. The default is the first key with full membership.
	PartitionKey *int
	// Timeout (TIMEOUT) makes the NIC wait 4.096 µs × 2^Timeout for an
	// acknowledgement. It is at most 31, 0 is for ever, and the default is 20.
	Timeout *int
	// RetryCount (RETRY_CNT) is how often the NIC sends again before it gives up:
	// from 0 to 7, the default.
	RetryCount *int
	// NICs (NICS) is how many ports a rank uses, at most 16. By default it takes
	// one, or its GPU's share of those that are equally near.
	NICs int
}
