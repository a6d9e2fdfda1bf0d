package plan

import (
	"errors"
	"fmt"
)

// A peerUse counts what one step does with one peer.
type peerUse struct {
	step                                 int
	fills, posts, puts, signals, flushes int
	reads, waits                         int
}

func (v *validator) checkStep(group, index int) error {
	steps := v.Ranks[v.rank].Groups[group]
	s := &steps[index]
	v.steps++
	if err := v.count(len(s.Signal) + len(s.Wait) + len(s.Flush) + len(s.After)); err != nil {
		return err
	}
	if err := checkRange("the channel", s.Channel, 0, max(v.Channels, 1)-1); err != nil {
		return err
	}
	if err := checkRange("the lag", s.Lag, 0, MaxLag); err != nil {
		return err
	}
	if index > 0 && s.Lag < steps[index-1].Lag {
		return fmt.Errorf("the lag falls from %d to %d", steps[index-1].Lag, s.Lag)
	}
	for i, ref := range s.After {
		if err := v.checkAfter(group, s.Lag, ref); err != nil {
			return fmt.Errorf("after %d: %w", i, err)
		}
	}
	v.multicasts, v.sent = 0, v.sent[:0]
	for i := range s.Moves {
		if err := v.checkMove(&s.Moves[i]); err != nil {
			return fmt.Errorf("move %d: %w", i, err)
		}
	}
	return v.checkPeers(s)
}

func (v *validator) checkAfter(group, lag int, ref Ref) error {
	groups := v.Ranks[v.rank].Groups
	switch {
	case ref.Group == group:
		return errors.New("it names the step's own group")
	case ref.Group < 0 || ref.Group >= len(groups) || ref.Step < 0 || ref.Step >= len(groups[ref.Group]):
		return fmt.Errorf("the rank has no step %d of group %d", ref.Step, ref.Group)
	case groups[ref.Group][ref.Step].Lag > lag:
		return fmt.Errorf("the lag falls from %d to %d", groups[ref.Group][ref.Step].Lag, lag)
	}
	return nil
}

func (v *validator) checkMove(m *Move) error {
	switch {
	case m.Action > Post:
		return fmt.Errorf("unknown action %d", uint8(m.Action))
	case len(m.Sources) == 0:
		return errors.New("it has no source")
	case len(m.Targets) == 0:
		return errors.New("it has no target")
	case len(m.Sources) > 1 && (m.Action == Copy || m.Action == Post):
		return fmt.Errorf("a copy or a post has one source, not %d", len(m.Sources))
	case m.Action == Post && m.Sources[0].Place > Output:
		return errors.New("the source of a post must be in the input or the output")
	case m.Action == Post && (len(m.Targets) > 1 || m.Targets[0].Place != Slot):
		return errors.New("the target of a post must be one slot")
	case v.Wide && m.Action == Accumulate && len(m.Sources) == 1:
		return errors.New("a wide partial result needs two sources or more")
	}
	if err := v.count(len(m.Sources) + len(m.Targets)); err != nil {
		return err
	}
	for i, o := range m.Sources {
		if err := v.checkSource(o); err != nil {
			return fmt.Errorf("source %d: %w", i, err)
		}
	}
	for i, o := range m.Targets {
		if err := v.checkTarget(m, o); err != nil {
			return fmt.Errorf("target %d: %w", i, err)
		}
	}
	return nil
}

func (v *validator) checkSource(o Operand) error {
	if o.Place == AllOutputs {
		return errors.New("a multicast store cannot be read")
	}
	err := v.checkOperand(o)
	if err == nil && o.Place == Slot {
		v.use(o.Rank).reads++
		err = v.use(o.Rank).check(o.Rank)
	}
	return err
}

func (v *validator) checkTarget(m *Move, o Operand) error {
	switch put := o.Place == PeerOutput || o.Place == AllOutputs; {
	case o.Place == Input || o.Place == PeerInput:
		return errors.New("an input cannot be written")
	case put && (m.Action != Copy || m.Sources[0].Place > Output):
		return errors.New("only a copy from the input or the output can write to a peer's output")
	case o.Place == Output && v.Wide && m.Action == Accumulate:
		return errors.New("a wide partial result does not fit the output")
	case o.Place == AllOutputs && len(m.Targets) > 1:
		return errors.New("a multicast store must be the only target")
	}
	if err := v.checkOperand(o); err != nil {
		return err
	}
	switch o.Place {
	case AllOutputs:
		v.multicasts++
		return nil
	case PeerOutput:
		v.send(o.Rank).puts++
	case Slot:
		v.send(o.Rank).fills++
		if m.Action == Post {
			v.use(o.Rank).posts++
		}
	default:
		return nil
	}
	return v.use(o.Rank).check(o.Rank)
}

func (v *validator) checkOperand(o Operand) error {
	switch {
	case o.Place > AllOutputs:
		return fmt.Errorf("unknown place %d", uint8(o.Place))
	case o.Rank < 0 || o.Chunk < 0:
		return fmt.Errorf("its rank (%d) or chunk (%d) is negative", o.Rank, o.Chunk)
	case o.Place <= Scratch:
		return v.checkChunk(v.rank, o.Place, o.Chunk)
	case o.Place == AllOutputs:
		// Only the root can have an output that others lack.
		return v.checkChunk((v.Root+1)%len(v.Ranks), Output, o.Chunk)
	}
	if err := v.checkPeer(o.Rank); err != nil || o.Place == Slot {
		return err
	}
	return v.checkChunk(o.Rank, o.Place-PeerInput, o.Chunk)
}

func (v *validator) checkPeer(peer int) error {
	if peer == v.rank {
		return errors.New("a rank is not its own peer")
	}
	return checkRange("the peer", peer, 0, len(v.Ranks)-1)
}

// checkPeers must be called after the step's moves have been checked.
func (v *validator) checkPeers(s *Step) error {
	for _, list := range [...]struct {
		name  string
		peers []int
		count func(v *validator, peer int)
	}{
		{"signal", s.Signal, func(v *validator, peer int) { v.use(peer).signals++ }},
		{"wait", s.Wait, func(v *validator, peer int) { v.use(peer).waits++ }},
		{"flush", s.Flush, func(v *validator, peer int) { v.send(peer).flushes++ }},
	} {
		for i, peer := range list.peers {
			err := v.checkPeer(peer)
			if err == nil {
				list.count(v, peer)
				err = v.use(peer).check(peer)
			}
			if err != nil {
				return fmt.Errorf("%s %d: %w", list.name, i, err)
			}
		}
	}
	switch {
	case v.multicasts > 1 && len(v.Ranks) > 1:
		return errors.New("it has two multicast stores, and may put to a peer once")
	case v.multicasts > 0 && len(v.sent) > 0:
		return fmt.Errorf("beside a multicast store, it may only signal to rank %d", v.sent[0])
	}
	return nil
}

func (v *validator) use(peer int) *peerUse {
	if v.uses[peer].step != v.steps {
		v.uses[peer] = peerUse{step: v.steps}
	}
	return &v.uses[peer]
}

func (v *validator) send(peer int) *peerUse {
	v.sent = append(v.sent, peer)
	return v.use(peer)
}

func (u *peerUse) check(peer int) error {
	switch {
	case u.fills > maxParts || u.reads > maxParts:
		return fmt.Errorf("a slot shared with rank %d has more than %d chunks", peer, maxParts)
	case u.posts > 0 && u.fills > 1:
		return fmt.Errorf("a post takes the whole slot to rank %d, which the step names twice", peer)
	case u.puts > 1 || u.signals > 1 || min(u.fills, 1)+min(u.puts+u.signals, 1)+u.flushes > 1:
		return fmt.Errorf("toward rank %d, a step may fill a slot, or put once and signal once, or flush once", peer)
	case min(u.reads, 1)+u.waits > 1:
		return fmt.Errorf("from rank %d, a step may read a slot or wait for one signal", peer)
	}
	return nil
}
