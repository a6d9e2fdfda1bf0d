package bench

import (
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// variables returns the settings in the environment whose names start with a prefix.
func variables(prefixes ...string) []string {
	return distinct(slices.DeleteFunc(os.Environ(), func(v string) bool {
		return !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(v, prefix) })
	}))
}

// lookUp returns the group in the first match of expr in a file, if there is one.
func lookUp(path, expr string) string {
	text, _ := os.ReadFile(path) // An unreadable file has no match.
	if m := regexp.MustCompile(expr).FindSubmatch(text); m != nil {
		return string(m[1])
	}
	return ""
}

// freeHostBytes returns the memory that the kernel and a container's limit can
// give, or the largest int if neither tells.
func freeHostBytes() int {
	number := func(path, expr string) (int, bool) {
		n, err := strconv.Atoi(lookUp(path, expr))
		return n, err == nil
	}
	free := math.MaxInt
	if kib, ok := number("/proc/meminfo", `MemAvailable:\s*(\d+)`); ok {
		free = kib << 10
	}
	for _, cgroup := range []struct{ dir, limit, used string }{
		{"/sys/fs/cgroup/", "memory.max", `(?m)^anon (\d+)`},
		{"/sys/fs/cgroup/memory/", "memory.limit_in_bytes", `(?m)^total_rss (\d+)`},
	} {
		if limit, ok := number(cgroup.dir+cgroup.limit, `(\d+)`); ok {
			used, _ := number(cgroup.dir+"memory.stat", cgroup.used)
			free = min(free, limit-used)
		}
	}
	return free
}
