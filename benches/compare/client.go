// Go's net/http as a peer of clients.rs. Arguments: URL, certificate, key, CA, and "close" or "keep".
// For each number on stdin it makes that many GETs, 16 at a time, and prints a line.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"
)

const concurrency = 16

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(os.Args[4])))
	identity := must(tls.LoadX509KeyPair(os.Args[2], os.Args[3]))
	client := http.Client{Transport: &http.Transport{
		TLSClientConfig:     &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{identity}},
		MaxIdleConnsPerHost: concurrency,
		DisableKeepAlives:   os.Args[5] == "close",
	}}
	for calls := 0; ; fmt.Println("done") {
		if _, err := fmt.Scan(&calls); err != nil {
			return
		}
		var callers sync.WaitGroup
		for range concurrency {
			callers.Go(func() {
				for range calls / concurrency {
					response := must(client.Get(os.Args[1]))
					if string(must(io.ReadAll(response.Body))) != `"127.0.0.1:8300"` {
						panic(response.Status)
					}
					response.Body.Close()
				}
			})
		}
		callers.Wait()
	}
}
