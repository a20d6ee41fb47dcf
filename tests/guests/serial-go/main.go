// Writes a line to the device named by its argument, and prints the line that comes back.
package main

import (
	"bufio"
	"fmt"
	"log"
	"os"
)

func main() {
	port, err := os.OpenFile(os.Args[1], os.O_RDWR, 0)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Fprintln(port, "ping")
	line, err := bufio.NewReader(port).ReadString('\n')
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(line)
}
