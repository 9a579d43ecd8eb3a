//! Under extreme load, the sidecar stays within the chart's memory limit, which a cgroup enforces.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use e2e::fixtures::BrokerKind;
use e2e::fixtures::tools::get_repository_root;
use e2e::harness::grpc::proto::SendRequest;
use e2e::harness::grpc::{self, PublishStream, proto::publish_response};
use e2e::harness::{
    Api, ApiRequest, ApiResponse, Handler, HandlerResponse, Sidecar, TestContext, secs, wait_until,
    with_timeout,
};
use e2e::node::is_root;
use e2e::usage::read_peak_resident_kib;
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const MIB: usize = 1 << 20;
const MAX_BODY: usize = 16 * MIB;
const SMALL_BODY: usize = 16 * 1024;

/// Returns the sidecar's memory limit in the chart, in bytes.
pub fn get_chart_limit() -> Result<usize> {
    let values = std::fs::read_to_string(get_repository_root().join("charts/queueside/values.yaml"))?;
    let values: Value = serde_saphyr::from_str(&values)?;
    let limit = values["sidecar"]["resources"]["limits"]["memory"]
        .as_str()
        .and_then(|quantity| quantity.strip_suffix("Mi"));
    Ok(limit
        .context("the chart's memory limit is not in Mi")?
        .parse::<usize>()?
        * MIB)
}

/// Fails if the kernel has killed `app`, which is what it does at the limit. Prints the peak charge.
pub fn ensure_within_memory_limit(app: &Sidecar, load: &str) -> Result<()> {
    let cgroup = app.cgroup.as_ref().context("the sidecar has no memory limit")?;
    let (peak_mib, limit_mib) = (cgroup.read_peak_bytes()? / MIB, cgroup.limit_bytes() / MIB);
    println!("{load}: peak charge {peak_mib} of {limit_mib} MiB");
    app.process
        .ensure_running()
        .with_context(|| format!("with {load}"))
}

/// Returns true if the tests that need a cgroup are skipped, as the pod tests are.
pub fn should_skip_tests() -> bool {
    !is_root() && !std::env::var("CI").is_ok_and(|ci| ci == "true")
}

/// Retries the request while it returns 429, as an application should.
async fn retry_while_busy(build_request: impl Fn() -> ApiRequest) -> Result<ApiResponse> {
    loop {
        let response = build_request().await?;
        if response.status != 429 {
            ensure!(response.status == 200, "{response:?}");
            return Ok(response);
        }
    }
}

pub async fn two_thousand_concurrent_requests_are_served(context: TestContext) -> Result<()> {
    let handler = Handler::start(|request| HandlerResponse::ok().body(request.body.clone()))?;
    let push = json!({"url": handler.url(), "concurrency": {"min": 16, "max": 16}});
    let spec = json!({"send": [{"queue": "orders"}], "request": [{"queue": "pricing"}],
        "receive": [{"queue": "orders"}, {"queue": "pricing", "push": push}], "pool": {"acquireTimeout": "1m"}});
    let app = context
        .declare_app(spec)
        .with_memory_limit(get_chart_limit()?)
        .await?;
    let create_body = |number: usize| format!("{number:SMALL_BODY$}");
    let mut connections = Vec::new();
    for _ in 0..2000 {
        connections.push(connect(&app).await?);
    }
    // Each request withholds its last byte at first, so that all 2,000 are in progress at the same time.
    for (number, connection) in connections.iter_mut().enumerate() {
        let path = if number % 4 == 0 {
            "/v1/request/pricing"
        } else {
            "/v1/send/orders"
        };
        begin_upload(
            connection,
            &format!("{path}?timeout=1m"),
            SMALL_BODY,
            &create_body(number).as_bytes()[..SMALL_BODY - 1],
        )
        .await?;
    }
    let finish = async |(number, connection): (usize, &mut TcpStream)| {
        connection
            .write_all(&create_body(number).as_bytes()[SMALL_BODY - 1..])
            .await?;
        let status = read_status(connection).await?;
        ensure!(status == 200, "request {number} got status {status}");
        Ok(())
    };
    try_join_all(connections.iter_mut().enumerate().map(finish)).await?;
    context.wait_for_depth("orders", 1500).await?;
    try_join_all((0..1500).map(|_| app.receive_and_ack("orders"))).await?;
    ensure_within_memory_limit(&app, "2,000 concurrent requests")
}

pub async fn connect(app: &Sidecar) -> Result<TcpStream> {
    Ok(TcpStream::connect(app.url.trim_start_matches("http://")).await?)
}

async fn begin_upload(stream: &mut TcpStream, path: &str, length: usize, body_prefix: &[u8]) -> Result<()> {
    let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n");
    Ok(stream.write_all(&[head.as_bytes(), body_prefix].concat()).await?)
}

pub async fn read_status(stream: &mut TcpStream) -> Result<u16> {
    let mut status_line = *b"HTTP/1.1 000";
    with_timeout(stream.read_exact(&mut status_line)).await??;
    Ok(std::str::from_utf8(&status_line[9..])?.parse()?)
}

pub async fn slow_uploads_time_out_and_do_not_block_other_destinations(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}, {queue: news}]")
        .with_memory_limit(get_chart_limit()?)
        .await?;
    let mut uploads = Vec::new();
    for length in [MAX_BODY, SMALL_BODY].into_iter().cycle().take(1000) {
        let mut upload = connect(&app).await?;
        // The first upload gets a permit and sends almost all of its body.
        let body_prefix = vec![
            0;
            if uploads.is_empty() {
                length - 1
            } else {
                SMALL_BODY - 1
            }
        ];
        begin_upload(&mut upload, "/v1/send/orders", length, &body_prefix).await?;
        uploads.push((length, upload));
    }
    app.send("orders", "small").expect_status(200).await?;
    app.send("news", vec![0; 8 * MIB]).expect_status(200).await?;

    for (length, upload) in &mut uploads {
        let status = read_status(upload).await?;
        ensure!(
            status == 408 || (status == 429 && *length == MAX_BODY),
            "an upload of {length} bytes got status {status}"
        );
    }
    ensure!(
        context.drain_queue("orders").await? == ["small"],
        "a partial body was sent"
    );
    drop(uploads);
    retry_while_busy(|| app.send("orders", vec![0; MIB])).await?;
    ensure_within_memory_limit(&app, "1,000 stalled uploads")
}

pub async fn concurrent_max_size_sends_stay_within_memory_limit(context: TestContext) -> Result<()> {
    let queues = ["a", "b", "c", "d"];
    let send = queues.map(|queue| json!({"queue": queue}));
    let app = context
        .declare_app(json!({"send": send, "pool": {"acquireTimeout": "2m"}}))
        .with_memory_limit(get_chart_limit()?)
        .await?;
    let body = Bytes::from(vec![b'x'; MAX_BODY]);
    let batch = Bytes::from([br#"[{"text": "\n"#, &body[20..], br#""}]"#].concat());
    let h2c = Api::from_h2c(&app.url)?;
    let client = app.connect_grpc().await?;
    let send_over_each_protocol = async |queue: &str| {
        let with_long_timeout = |request: ApiRequest| request.query("timeout", "2m");
        let unary = async {
            let message = Some(grpc::create_message(body.clone()));
            anyhow::Ok(
                client
                    .clone()
                    .send(SendRequest {
                        destination: queue.to_owned(),
                        message,
                    })
                    .await?,
            )
        };
        let streamed = async {
            let stream = PublishStream::open(&app.connect_grpc().await?).await?;
            stream.publish(0, queue, grpc::create_message(body.clone()));
            let results = stream.finish().await?;
            ensure!(
                matches!(results[0].result, Some(publish_response::Result::Ack(_))),
                "{results:?}"
            );
            Ok(())
        };
        tokio::try_join!(
            retry_while_busy(|| with_long_timeout(app.send(queue, body.clone()))),
            retry_while_busy(|| with_long_timeout(app.send(queue, body.clone()))),
            retry_while_busy(|| with_long_timeout(h2c.send(queue, body.clone()))),
            retry_while_busy(|| with_long_timeout(
                app.post(&format!("/v1/send/{queue}/batch")).body(batch.clone())
            )),
            unary,
            streamed,
        )?;
        context.wait_for_depth(queue, 6).await?;
        context
            .broker
            .delete_queue(&context.get_name_on_broker(queue))
            .await
    };
    try_join_all(queues.map(send_over_each_protocol)).await?;
    ensure_within_memory_limit(&app, "24 clients sending 16 MiB")
}

/// At first the clients do not read their responses. The sidecar must not buffer one message for each of them.
pub async fn concurrent_max_size_receives_stay_within_memory_limit(context: TestContext) -> Result<()> {
    const MESSAGE_COUNT: usize = 20;
    let sender = context.declare_endpoint("sender", "send: [{queue: orders}]");
    let (sender, app) = tokio::try_join!(
        sender,
        context
            .declare_app("receive: [{queue: orders}]")
            .with_memory_limit(get_chart_limit()?)
    )?;
    let body = Bytes::from(vec![7; MAX_BODY]);
    for _ in 0..MESSAGE_COUNT {
        sender
            .send("orders", body.clone())
            .query("timeout", "2m")
            .expect_status(200)
            .await?;
    }
    let mut connections = Vec::new();
    for number in 0..MESSAGE_COUNT {
        let mut connection = connect(&app).await?;
        let path_suffix = if number < 16 { "/batch?max=1&" } else { "?" };
        begin_upload(
            &mut connection,
            &format!("/v1/receive/orders{path_suffix}wait=2m&lease=10m"),
            0,
            b"",
        )
        .await?;
        connections.push(connection);
    }
    let sample_leases_twice = || async {
        let before = app.get_metric("leases").await?;
        tokio::time::sleep(secs(2)).await;
        Ok((before, app.get_metric("leases").await?))
    };
    wait_until(sample_leases_twice, |(before, after)| {
        *before > 0 && before == after
    })
    .await?;
    ensure_within_memory_limit(
        &app,
        &format!("20 clients not reading 16 MiB from {}", context.broker_kind()),
    )?;

    let read_and_ack = async |mut connection: TcpStream| {
        let mut response = Vec::new();
        while !is_complete_response(&response) {
            ensure!(
                connection.read_buf(&mut response).await? > 0,
                "the response was truncated"
            );
        }
        app.settle(
            &find_token(&response).context("the response has no token")?,
            "ack",
        )
        .expect_status(204)
        .await
    };
    try_join_all(connections.into_iter().map(read_and_ack)).await?;
    ensure_within_memory_limit(
        &app,
        &format!("20 clients receiving 16 MiB from {}", context.broker_kind()),
    )
}

pub async fn max_size_receives_from_many_destinations_stay_within_memory_limit(
    context: TestContext,
) -> Result<()> {
    let queues: Vec<_> = (0..20).map(|number| format!("q{number}")).collect();
    let entries: Vec<_> = queues.iter().map(|queue| json!({"queue": queue})).collect();
    let sender = context.declare_endpoint("sender", json!({"send": entries}));
    let (sender, app) = tokio::try_join!(
        sender,
        context
            .declare_app(json!({"receive": entries}))
            .with_memory_limit(get_chart_limit()?)
    )?;
    let body = Bytes::from(vec![7; MAX_BODY]);
    for queue in &queues {
        sender
            .send(queue, body.clone())
            .query("timeout", "2m")
            .expect_status(200)
            .await?;
    }
    let receive = async |queue: &String| {
        let response = app
            .post(&format!("/v1/receive/{queue}?wait=2m"))
            .expect_status(200)
            .await?;
        ensure!(response.body == body, "the message from {queue} has changed");
        app.settle(response.token(), "ack").expect_status(204).await
    };
    try_join_all(queues.iter().map(receive)).await?;
    ensure_within_memory_limit(&app, "20 destinations receiving 16 MiB")
}

/// The prefetched messages close the session window, so the broker cannot finish its current transfer.
pub async fn prefetched_large_messages_are_released_when_idle(context: TestContext) -> Result<()> {
    let other_app = context.declare_endpoint("other", "send: [{queue: orders}], receive: [{queue: orders}]");
    let app = context.declare_app("receive: [{queue: orders, prefetch: 10}], pool: {idleTimeout: 3s}");
    let (other_app, app) = tokio::try_join!(other_app, app)?;
    for _ in 0..6 {
        other_app
            .send("orders", vec![7; MAX_BODY])
            .query("timeout", "2m")
            .expect_status(200)
            .await?;
    }
    app.receive_and_ack("orders").await?;
    for _ in 1..6 {
        other_app.receive_and_ack("orders").await?;
    }
    Ok(())
}

/// No response can hold all the messages, so each must be marked as truncated.
pub async fn concurrent_large_browses_all_finish(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: orders}]")
        .with_memory_limit(get_chart_limit()?)
        .await?;
    for _ in 0..16 {
        app.send("orders", vec![7; MIB]).expect_status(200).await?;
    }
    for response in try_join_all((0..12).map(|_| app.get("/v1/browse/orders").expect_status(200))).await? {
        let message_count = response.json().as_array().map_or(0, Vec::len);
        ensure!(
            response.header("queueside-truncated") == Some("true"),
            "a response with {message_count} messages was not marked as truncated"
        );
    }
    ensure_within_memory_limit(&app, "12 browses of 16 MiB")
}

fn find_header(response: &[u8], name: &str) -> Option<String> {
    let head = String::from_utf8_lossy(&response[..response.len().min(2048)]);
    Some(
        head.split_once(&format!("\r\n{name}: "))?
            .1
            .split_once("\r\n")?
            .0
            .to_owned(),
    )
}

fn is_complete_response(response: &[u8]) -> bool {
    if find_header(response, "transfer-encoding").is_some() {
        return response.ends_with(b"\r\n0\r\n\r\n");
    }
    let header_length = response.windows(4).position(|bytes| bytes == b"\r\n\r\n");
    let length = find_header(response, "content-length").and_then(|length| length.parse::<usize>().ok());
    header_length
        .zip(length)
        .is_some_and(|(header_length, length)| response.len() >= header_length + 4 + length)
}

/// Finds the delivery token in the header, or at either end of a batch with one message.
fn find_token(response: &[u8]) -> Option<String> {
    find_header(response, "queueside-delivery").or_else(|| {
        let ends = [response.get(..2048)?, &response[response.len() - 2048..]].concat();
        Some(
            String::from_utf8_lossy(&ends)
                .split_once(r#""token":""#)?
                .1
                .split_once('"')?
                .0
                .to_owned(),
        )
    })
}

pub async fn oversize_message_is_dead_lettered_without_being_buffered(context: TestContext) -> Result<()> {
    // Classic copies a message several times on its small heap.
    let size = if context.broker_kind() == BrokerKind::Classic {
        24 * MIB
    } else {
        64 * MIB
    };
    let sender = context
        .declare_endpoint("sender", "send: [{queue: orders}]")
        .arg("--max-body", "64Mi");
    let (sender, app) = tokio::try_join!(sender, context.declare_app("receive: [{queue: orders}]"))?;
    sender
        .send("orders", vec![0; size])
        .query("timeout", "2m")
        .expect_status(200)
        .await?;
    sender.send("orders", "next").expect_status(200).await?;
    sender.stop().await?;

    let initial_peak_kib = read_peak_resident_kib(app.process.pid())?;
    ensure!(
        app.receive_and_ack("orders").await?.text() == "next",
        "the large message was delivered"
    );
    context.wait_for_depth("orders.dlq", 1).await?;
    let growth_bytes = usize::try_from(read_peak_resident_kib(app.process.pid())? - initial_peak_kib)? * 1024;
    println!(
        "a message of {} MiB on {}: {} MiB more resident",
        size / MIB,
        context.broker_kind(),
        growth_bytes / MIB
    );
    ensure!(
        growth_bytes < size,
        "peak resident memory grew by {growth_bytes} bytes"
    );
    app.stop().await?;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}
