//! No send or receive path wraps, re-encodes or rounds a message.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use e2e::harness::grpc::proto::settle::Action;
use e2e::harness::grpc::proto::{Message, Property, SendRequest, property};
use e2e::harness::grpc::{self, ConsumeStream};
use e2e::harness::{ApiResponse, Handler, HandlerResponse, Sidecar, TestContext};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// The smallest positive integer that a double cannot represent.
const LARGE_LONG: i64 = 9_007_199_254_740_993;

#[derive(Debug, PartialEq)]
struct Content {
    body: Vec<u8>,
    content_type: String,
    large_long: Option<i64>,
}

pub async fn edge_case_bodies_and_64_bit_property_are_identical_on_every_path(
    context: TestContext,
) -> Result<()> {
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let queues = ["pulled", "batched", "streamed", "pushed"];
    let send = queues.map(|queue| json!({"queue": queue}));
    let mut receive = send.clone();
    receive[3]["push"] = json!({"url": handler.url()});
    let app = context
        .declare_app(json!({"send": send, "receive": receive}))
        .await?;
    let mut stream = ConsumeStream::open(&app.connect_grpc().await?, "streamed", 100).await?;

    let json = format!(r#"{{"n":  {LARGE_LONG}, "x": 1.10}}"#);
    let cases: [(&str, &[u8]); 5] = [
        ("application/json", json.as_bytes()),
        ("application/json", b"\"\xff\xfe\""),
        ("text/plain; charset=utf-8", b"\xc3\x28\x00\xed\xa0\x80"),
        ("application/json", b""),
        ("application/octet-stream", b""),
    ];
    let cases_by_protocol = cases.into_iter().flat_map(|case| [(case, false), (case, true)]);
    for (index, ((content_type, body), over_grpc)) in cases_by_protocol.enumerate() {
        let sent = Content {
            body: body.to_vec(),
            content_type: content_type.to_owned(),
            large_long: Some(LARGE_LONG),
        };
        for queue in queues {
            sent.send(&app, queue, over_grpc).await?;
        }
        let (token, streamed) = stream.expect_delivery().await?;
        stream.settle(&token, Action::Ack);
        let batch = app
            .receive_batch("batched", 1)
            .query("lease", "10m")
            .expect_status(200)
            .await?;
        let received = [
            Content::from_response(&app.receive_and_ack("pulled").await?),
            Content::from_batch(&batch)?,
            Content::from_grpc_message(streamed),
            Content::from_response(&handler.wait_for_requests(index + 1).await?[index]),
        ];
        for (path, received) in queues.iter().zip(received) {
            ensure!(
                received == sent,
                "{sent:?} (sent over gRPC: {over_grpc}) was received from {path} as {received:?}"
            );
        }
    }
    Ok(())
}

impl Content {
    async fn send(&self, app: &Sidecar, queue: &str, over_grpc: bool) -> Result<()> {
        if over_grpc {
            let large_long = Property {
                value: self.large_long.map(property::Value::LongValue),
            };
            let message = Message {
                content_type: self.content_type.clone(),
                properties: [("large".to_owned(), large_long)].into(),
                ..grpc::create_message(self.body.clone())
            };
            app.connect_grpc()
                .await?
                .send(SendRequest {
                    destination: queue.to_owned(),
                    message: Some(message),
                })
                .await?;
        } else {
            let request = app
                .send(queue, self.body.clone())
                .header("Content-Type", &self.content_type);
            request
                .header("Queueside-Properties", json!({"large": self.large_long}))
                .expect_status(200)
                .await?;
        }
        Ok(())
    }

    fn from_response(response: &ApiResponse) -> Self {
        let content_type = response.header("content-type").unwrap_or_default().to_owned();
        Self {
            body: response.body.to_vec(),
            content_type,
            large_long: parse_large_long(&response.properties()),
        }
    }

    fn from_batch(response: &ApiResponse) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Item {
            json: Option<Box<RawValue>>,
            text: Option<String>,
            base64: Option<String>,
            content_type: String,
            properties: Value,
        }
        let [item]: [Item; 1] = serde_json::from_slice(&response.body).context(response.text())?;
        let body = match (item.json, item.text, item.base64) {
            (Some(json), None, None) => json.get().into(),
            (None, text, None) => text.unwrap_or_default().into(),
            (None, None, Some(base64)) => BASE64_STANDARD.decode(base64)?,
            _ => bail!("more than one body: {response:?}"),
        };
        Ok(Self {
            body,
            content_type: item.content_type,
            large_long: parse_large_long(&item.properties),
        })
    }

    fn from_grpc_message(mut message: Message) -> Self {
        let large_long = match message
            .properties
            .remove("large")
            .and_then(|property| property.value)
        {
            Some(property::Value::LongValue(large_long)) => Some(large_long),
            _ => None,
        };
        Self {
            body: message.body.into(),
            content_type: message.content_type,
            large_long,
        }
    }
}

fn parse_large_long(properties: &Value) -> Option<i64> {
    properties["large"]["value"]
        .as_str()?
        .parse()
        .ok()
        .filter(|_| properties["large"]["type"] == "long")
}
