//! Configures Artemis as its administrator would, through Jolokia.

use crate::prelude::*;

/// Gives the addresses that match `pattern` these address settings.
pub async fn set_address_settings_on(
    broker: &TestBroker,
    pattern: &str,
    settings: impl IntoSpec,
) -> Result<()> {
    let arguments = json!([pattern, settings.into_json().to_string()]);
    broker
        .execute_operation("addAddressSettings(java.lang.String,java.lang.String)", arguments)
        .await?;
    Ok(())
}

/// Creates a queue on `address`. `attributes` are fields of Artemis's `QueueConfiguration`; by default the
/// queue is anycast, and has the name of the address.
pub async fn create_queue_on(broker: &TestBroker, address: &str, attributes: impl IntoSpec) -> Result<()> {
    let mut configuration =
        json!({"name": address, "address": address, "routing-type": "ANYCAST", "auto-create-address": true});
    merge_fields(&mut configuration, attributes);
    let arguments = json!([configuration.to_string(), false]);
    broker
        .execute_operation("createQueue(java.lang.String,boolean)", arguments)
        .await?;
    Ok(())
}

/// Creates a divert from `address` to `forwarding_address`, and returns its name.
pub async fn create_divert_on(
    broker: &TestBroker,
    address: &str,
    forwarding_address: &str,
    exclusive: bool,
) -> Result<String> {
    let name = format!("{address}-divert");
    let operation = format!(
        "createDivert({},boolean,java.lang.String,java.lang.String)",
        ["java.lang.String"; 4].join(",")
    );
    broker
        .execute_operation(
            &operation,
            json!([name, name, address, forwarding_address, exclusive, null, null]),
        )
        .await?;
    Ok(name)
}

/// Sets each of `fields` in the JSON object `target`.
pub fn merge_fields(target: &mut Value, fields: impl IntoSpec) {
    for (name, value) in fields.into_json().as_object().into_iter().flatten() {
        target[name] = value.clone();
    }
}

/// Calls [`set_address_settings_on`] for names in the shop.
pub async fn set_address_settings(
    context: &OperatorTestContext,
    pattern: &str,
    settings: impl IntoSpec,
) -> Result<()> {
    set_address_settings_on(
        &context.broker,
        &context.shop.get_name_on_broker(pattern),
        settings,
    )
    .await
}

/// Calls [`create_queue_on`] for a name in the shop.
pub async fn create_foreign_queue(
    context: &OperatorTestContext,
    address: &str,
    attributes: impl IntoSpec,
) -> Result<()> {
    create_queue_on(
        &context.broker,
        &context.shop.get_name_on_broker(address),
        attributes,
    )
    .await
}

/// Calls [`create_divert_on`] for names in the shop.
pub async fn create_divert(
    context: &OperatorTestContext,
    address: &str,
    forwarding_address: &str,
    exclusive: bool,
) -> Result<String> {
    let [address, forwarding_address] =
        [address, forwarding_address].map(|name| context.shop.get_name_on_broker(name));
    create_divert_on(&context.broker, &address, &forwarding_address, exclusive).await
}

/// Applies a resource in the shop, and waits until it is Ready.
pub async fn apply_until_ready(
    context: &OperatorTestContext,
    kind: &str,
    name: &str,
    spec: impl IntoSpec,
) -> Result<Resource> {
    let resource = context
        .shop
        .apply(&context.shop.build_manifest(kind, name, spec))
        .await?;
    resource.wait_until_ready().await
}

/// Sets `allowUnsafe: [risk]` on the Broker `main`.
pub async fn allow_risk(context: &OperatorTestContext, risk: &str) -> Result<()> {
    context
        .get_main_broker()
        .merge_patch(json!({"spec": {"allowUnsafe": [risk]}}))
        .await
}

/// Starts a broker with `options`, and points the Broker `main` at it.
pub async fn switch_broker(context: &OperatorTestContext, options: BrokerOptions) -> Result<TestBroker> {
    let broker = TestBroker::start_with(Artemis, options).await?;
    let spec = json!({"urls": [broker.amqp_url()], "management": {"urls": [broker.management_url()]}});
    context
        .get_main_broker()
        .merge_patch(json!({"spec": spec}))
        .await?;
    context.get_main_broker().wait_until_ready().await?;
    Ok(broker)
}

/// Returns `count` durable messages that have the same last-value key.
pub fn create_messages(count: usize) -> Vec<ProtonMessage> {
    let create_message =
        |index: usize| ProtonMessage::from_text(&index.to_string()).with_property("_AMQ_LVQ_NAME", "key");
    (0..count).map(create_message).collect()
}
