// Prints each file that its arguments name. Go picks among preopens with code of its own.
package main

import (
	"fmt"
	"os"
)

func main() {
	for _, path := range os.Args[1:] {
		data, err := os.ReadFile(path)
		if err != nil {
			data = []byte("!" + err.Error())
		}
		fmt.Printf("%s\n", data)
	}
}
