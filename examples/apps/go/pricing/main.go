// Pricing replies to requests on the queue `pricing`. The HTTP response is the reply.
package main

import (
	"cmp"
	"encoding/json/v2"
	"log"
	"net/http"
	"os"
)

var unitPricesCents = map[string]int{"tea": 450, "coffee": 700}

func handlePriceRequest(w http.ResponseWriter, r *http.Request) {
	var item struct {
		SKU      string `json:"sku"`
		Quantity int    `json:"quantity"`
	}
	if err := json.UnmarshalRead(r.Body, &item); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest) // Dead-letters the request.
		return
	}
	reply := map[string]any{"totalCents": nil}
	if unitPrice, found := unitPricesCents[item.SKU]; found {
		reply["totalCents"] = unitPrice * item.Quantity
	}
	w.Header().Set("Content-Type", "application/json")
	if err := json.MarshalWrite(w, reply); err != nil {
		log.Print(err)
	}
}

func main() {
	http.HandleFunc("POST /price", handlePriceRequest)
	log.Fatal(http.ListenAndServe("127.0.0.1:"+cmp.Or(os.Getenv("PORT"), "8080"), nil))
}
