// Orders receives orders from the queue `orders`, requests a price from `pricing`, and publishes each to `events`.
package main

import (
	"bytes"
	"cmp"
	"encoding/json/v2"
	"fmt"
	"log"
	"net/http"
	"os"
)

var sidecarURL = cmp.Or(os.Getenv("QUEUESIDE_URL"), "http://127.0.0.1:7070")

type order struct {
	ID         string `json:"id"`
	SKU        string `json:"sku"`
	Quantity   int    `json:"quantity"`
	TotalCents *int   `json:"totalCents,omitzero"`
}

func postJSON(path string, message order, result any) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	response, err := http.Post(sidecarURL+path, "application/json", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", path, response.Status)
	}
	return json.UnmarshalRead(response.Body, result)
}

// handleOrder responds with the status that tells the sidecar how to settle the order; 200 acks it.
func handleOrder(w http.ResponseWriter, r *http.Request) {
	var received order
	if err := json.UnmarshalRead(r.Body, &received); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest) // Dead-lettered.
		return
	}
	if err := postJSON("/v1/request/pricing", received, &received); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError) // Redelivered later.
		return
	}
	if received.TotalCents == nil {
		http.Error(w, "unknown SKU", http.StatusUnprocessableEntity) // Dead-lettered.
		return
	}
	if err := postJSON("/v1/send/events", received, new(any)); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

func main() {
	http.HandleFunc("POST /orders", handleOrder)
	log.Fatal(http.ListenAndServe("127.0.0.1:"+cmp.Or(os.Getenv("PORT"), "8080"), nil))
}
