// A WAGI handler that is an ordinary Go CGI program. It echoes a request's body, or else says hello.
//
//	GOOS=wasip1 GOARCH=wasm go build -o hello.wasm .
package main

import (
	"io"
	"log"
	"net/http"
	"net/http/cgi"
)

func handle(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "text/plain")
	if r.ContentLength > 0 {
		io.Copy(w, r.Body)
		return
	}
	io.WriteString(w, "Hello, world!\n")
}

func main() {
	if err := cgi.Serve(http.HandlerFunc(handle)); err != nil {
		log.Fatal(err)
	}
}
