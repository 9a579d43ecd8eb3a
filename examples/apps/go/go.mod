module queueside.dev/examples

go 1.27
