//! The settings `push.format`, `push.headers`, `retry.ordered` and `lease` of a `receive` entry.

use e2e::fixtures::Release;

use crate::prelude::*;
use crate::push::respond_with_status_from_body;

pub fn add(suite: &mut Suite) {
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![
            json_format_moves_message_fields_into_body,
            headers_are_set_on_pushes_and_error_reports,
            reserved_header_is_refused_by_name,
            unordered_retry_lets_later_messages_overtake,
            entry_lease_is_default_for_receive_and_extend,
            first_release_refuses_only_entries_with_new_settings,
        ],
    );
}

async fn json_format_moves_message_fields_into_body(context: TestContext) -> Result<()> {
    let handler = Handler::start(|_| HandlerResponse::ok())?;
    let mut spec = create_push_spec(&handler, "format: Json");
    spec["send"] = json!([{"queue": "orders"}]);
    let app = context.declare_app(spec).await?;
    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let message = json!({"base64": "AP8=", "id": "order-17", "subject": "Grüße", "properties": {"Region": "EU"},
        "traceparent": traceparent});
    app.send_batch("orders", &json!([message]))
        .expect_status(200)
        .await?;

    let request = handler.wait_for_requests(1).await?.remove(0);
    for (field, value) in message.as_object().into_iter().flatten() {
        assert_eq!(&request.json()[field], value, "{field}");
    }
    assert_eq!(request.json()["deliveryCount"], 1);
    let names = [
        "content-type",
        "traceparent",
        "queueside-properties",
        "queueside-subject",
    ];
    assert_eq!(
        names.map(|name| request.header(name)),
        [Some("application/json"), Some(traceparent), None, None]
    );
    Ok(())
}

async fn headers_are_set_on_pushes_and_error_reports(context: TestContext) -> Result<()> {
    let handler = Handler::start(respond_with_status_from_body)?;
    let headers = "{Host: shop.example, Authorization: Bearer abc, Content-Type: text/csv}";
    let push = format!("headers: {headers}, errorUrl: '{}/errors'", handler.url());
    let _app = context.declare_app(create_push_spec(&handler, &push)).await?;
    context.publish_messages("orders", [422]).await?;

    let requests = handler.wait_for_requests(2).await?;
    for (request, content_type) in requests.iter().zip(["text/csv", "application/json"]) {
        let get_values = |name| request.headers.get_all(name).iter().cloned().collect::<Vec<_>>();
        assert_eq!(
            ["host", "authorization", "content-type"].map(get_values),
            [["shop.example"], ["Bearer abc"], [content_type]]
        );
    }
    Ok(())
}

async fn reserved_header_is_refused_by_name(context: TestContext) -> Result<()> {
    let _ = context
        .declare_app("receive: [{queue: orders, push: {url: 'unix:/a', headers: {Content-Length: '0'}}}]");
    assert_contains_all(
        context.expect_apply_error().await?,
        &["push.headers", "Content-Length"],
    );
    Ok(())
}

async fn unordered_retry_lets_later_messages_overtake(context: TestContext) -> Result<()> {
    let handler =
        Handler::start(|request| respond_with_status_from_body(request).header("Retry-After", 3600))?;
    let mut spec = create_push_spec(&handler, "");
    spec["receive"][0]["retry"] = json!({"initial": "1h", "ordered": false});
    spec["send"] = json!([{"queue": "orders"}]);
    let app = context.declare_app(spec).await?;
    let bodies = ["500", "429", "200", "201"];
    let batch = bodies.map(|text| json!({"text": text, "group": "customer-1"}));
    app.send_batch("orders", &json!(batch)).expect_status(200).await?;
    handler.wait_for_requests(4).await?;
    assert_eq!(handler.get_bodies(), bodies);
    assert_eq!(handler.get_peak_concurrency(), 1);
    Ok(())
}

async fn entry_lease_is_default_for_receive_and_extend(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("receive: [{queue: orders, lease: 200ms}]")
        .await?;
    context.publish_messages("orders", ["order"]).await?;
    // Each wait is shorter than the 30 s of an entry without `lease`.
    let receive = || app.receive("orders").query("wait", "25s");
    receive().expect_status(200).await?;
    let second = receive().query("lease", "1h").expect_status(200).await?;
    app.settle(second.token(), "extend").expect_status(204).await?;
    let third = receive().expect_status(200).await?;
    assert_eq!([second.delivery_count(), third.delivery_count()], [2, 3]);
    Ok(())
}

async fn first_release_refuses_only_entries_with_new_settings(context: TestContext) -> Result<()> {
    let spec = "receive: [{queue: plain}, {queue: lease, lease: 1h}, \
        {queue: push-json, push: {url: 'unix:/a', format: Json}}, \
        {queue: push-headers, push: {url: 'unix:/a', headers: {Host: a}}}, \
        {queue: unordered-retry, push: {url: 'unix:/a'}, retry: {ordered: false}}]";
    let program = Release::V0_1_0.get_binary_path("queueside-sidecar").await?;
    let app = context.declare_app(spec).with_program(program).await?;
    for name in ["lease", "push-json", "push-headers", "unordered-retry"] {
        app.receive(name).expect_problem(501, "unsupported").await?;
    }
    app.expect_no_message("plain").await?;
    Ok(())
}
