package mixed

var Philox = philox
