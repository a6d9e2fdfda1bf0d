package plan

// CheckWithin is Check with a budget of its own.
var CheckWithin = checkWithin
