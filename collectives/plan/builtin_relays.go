package plan

// Relays returns a function that names the relays of a job's two-level all-to-all, for a collective
// that has no plan and is to use the same links. A message for target on another host goes from its
// source to relay(source, target), then to relay(target, target), and then to target. Some of those
// may be the same rank. The function returns -1 if the job lacks either rank.
//
// job.Hosts must not be nil.
func Relays(job Job) (relay func(near, target int) int, err error) {
	if len(job.Hosts) != job.Ranks || job.Rails != nil && len(job.Rails) != job.Ranks {
		return nil, invalidf("there are hosts for %d ranks and rails for %d, and the job has %d", len(job.Hosts), len(job.Rails), job.Ranks)
	}
	l := newLayout(job)
	return func(near, target int) int {
		if min(near, target) < 0 || max(near, target) >= job.Ranks {
			return -1
		}
		return l.relay(l.hostOf[near], whole(target))
	}, nil
}
