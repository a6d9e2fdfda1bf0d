module github.com/ibchan/ibchan/internal/dist

go 1.26.0

require golang.org/x/mod v0.29.0
