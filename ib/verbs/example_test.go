package verbs_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/verbs"
)

// A Fabric usually goes in the NIC field of ibchan.Config, which opens it.
func ExampleFabric() {
	fabric := verbs.Fabric{Settings: verbs.Settings{HCA: "=mlx5_99:1", TrafficClass: new(106)}}
	nics, err := fabric.Open(context.Background(), ib.Member{})
	if errors.Is(err, verbs.ErrUnavailable) {
		fmt.Println("no such port") // err says why, and what to change
	}
	for _, nic := range nics {
		fmt.Println(nic.Info().Name, nic.Close())
	}
	// Output: no such port
}
