//! A config from a newer operator, with an enum variant that this sidecar does not know.

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    // Parsing does not depend on the broker type.
    suite.add_for_brokers(
        &[BrokerKind::Artemis],
        test_cases![unknown_enum_variant_rejects_only_its_destination],
    );
}

async fn unknown_enum_variant_rejects_only_its_destination(context: TestContext) -> Result<()> {
    let builder = context.declare_app(
        "send: [{queue: orders}, {queue: stream}], receive: [{queue: orders}, {queue: archived}]",
    );
    context.apply().await?;
    let mut config = serde_json::to_value(context.read_config("app")?)?;
    config["send"]["stream"]["kind"] = json!("Stream");
    config["receive"]["archived"]["deadLetter"] = json!({"by": "archive"});
    std::fs::write(context.get_config_path("app"), config.to_string())?;
    let app = builder.await?;

    let send_problem = app.send("stream", "x").expect_problem(501, "unsupported").await?;
    assert_contains_all(&send_problem["detail"], &["stream", "Stream"]);
    let receive_problem = app.receive("archived").expect_problem(501, "unsupported").await?;
    assert_contains_all(&receive_problem["detail"], &["archived", "config value archive"]);
    app.send("orders", "order-17").expect_status(200).await?;
    assert_eq!(app.receive_and_ack("orders").await?.text(), "order-17");
    Ok(())
}
