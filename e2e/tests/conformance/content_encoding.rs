//! An encoded body is stored with its encoding, or it is refused.

use crate::message_forms::{GZIP_BODY, start_gzip_handler};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        http_content_encoding_is_carried_on_send_request_and_replies
    ]);
    suite.add_for_brokers(
        &[BrokerKind::RabbitMq],
        test_cases![encoding_that_cannot_be_carried_is_refused],
    );
}

fn set_gzip_body(request: ApiRequest) -> ApiRequest {
    request
        .header("Content-Type", "application/json")
        .header("Content-Encoding", "gzip")
        .body(GZIP_BODY)
}

#[track_caller]
fn assert_gzip_body(message: &ApiResponse) {
    assert_eq!(message.body, GZIP_BODY);
    assert_eq!(message.header("content-type"), Some("application/json"));
    assert_eq!(message.header("queueside-content-encoding"), Some("gzip"));
    assert_eq!(message.header("content-encoding"), None);
}

async fn http_content_encoding_is_carried_on_send_request_and_replies(context: TestContext) -> Result<()> {
    let handler = start_gzip_handler()?;
    let spec = json!({
        "send": [{"queue": "out"}],
        "request": [{"queue": "pulled", "as": "ask-pulled"}, {"queue": "pushed", "as": "ask-pushed"}],
        "receive": [{"queue": "pulled"}, {"queue": "pushed", "push": {"url": handler.url()}}],
    });
    let app = context.declare_app(spec).await?;

    set_gzip_body(app.post("/v1/send/out")).expect_status(200).await?;
    let on_broker = context.receive_message("out").await?;
    assert_eq!(on_broker.body_bytes(), GZIP_BODY);
    assert_eq!(on_broker.content_encoding.as_deref(), Some("gzip"));

    assert_gzip_body(
        &set_gzip_body(app.post("/v1/request/ask-pushed"))
            .expect_status(200)
            .await?,
    );
    assert_gzip_body(&handler.get_requests()[0]);

    let respond = async {
        let request = app.lease_message("pulled").await?;
        assert_gzip_body(&request);
        set_gzip_body(app.settle(request.token(), "reply"))
            .expect_status(204)
            .await
    };
    let request = set_gzip_body(app.post("/v1/request/ask-pulled")).expect_status(200);
    assert_gzip_body(&tokio::try_join!(request, respond)?.0);
    Ok(())
}

async fn encoding_that_cannot_be_carried_is_refused(context: TestContext) -> Result<()> {
    let app = context.declare_app("send: [{queue: out}]").await?;
    let conflict = set_gzip_body(app.post("/v1/send/out")).header("Queueside-Content-Encoding", "br");
    let batch = app
        .send_batch("out", &create_text_batch(["order"]))
        .header("Content-Encoding", "gzip");
    for request in [conflict, batch] {
        let problem = request.expect_problem(400, "bad_request").await?;
        assert_contains_all(&problem["detail"], &["Content-Encoding", "gzip"]);
    }
    assert_eq!(context.get_depth("out").await?, 0);
    Ok(())
}
