//! Tests of resolution: names, conflicts, permissions and credentials.

use queueside_crds::error::Reason;
use queueside_crds::key::Kind;
use queueside_crds::resolve::{ResolvedEndpoint, UserProvisioning};

use crate::{format_resource, parse_key, parse_manifests};

const BROKER_REF: &str = "brokerRef: {name: main, namespace: mq}";

fn format_broker(tenant: &str) -> String {
    let spec =
        format!("type: RabbitMQ, urls: ['amqp://mq'], tenants: [{{namespaceSelector: {{}}, {tenant}}}]");
    format_resource("Broker", "mq/main", &spec)
}

fn format_destination(kind: &str, namespaced_name: &str, spec: &str) -> String {
    format_resource(kind, namespaced_name, &format!("{BROKER_REF}, {spec}"))
}

fn resolve_endpoint(documents: &[String], namespaced_name: &str) -> ResolvedEndpoint {
    let manifests = parse_manifests(&documents.concat());
    manifests
        .catalog()
        .resolve_endpoint(
            &parse_key(Kind::Endpoint, namespaced_name),
            UserProvisioning::Managed("test"),
        )
        .unwrap()
}

fn list_reasons(endpoint: &ResolvedEndpoint) -> Vec<Reason> {
    endpoint.errors.iter().map(|error| error.reason).collect()
}

#[test]
fn destination_name_defaults_to_tenant_prefix_and_resource_name() {
    for (tenant, namespaced_name, spec, expected) in [
        ("", "mq/orders", "", Ok("orders")),
        ("", "shop/orders", "", Ok("shop.orders")),
        ("", "shop/orders", "name: shop.Legacy", Ok("shop.Legacy")),
        (
            "",
            "shop/orders",
            "name: shopping.orders",
            Err(Reason::NotPermitted),
        ),
        ("", "shop/dlq", "", Err(Reason::Invalid)),
        ("", "amq/orders", "", Err(Reason::Invalid)),
        ("", "mq/orders", "name: _qs", Err(Reason::Invalid)),
        (
            "namePrefix: 'k8s/{namespace}/'",
            "shop/orders",
            "",
            Ok("k8s/shop/orders"),
        ),
    ] {
        let manifests =
            parse_manifests(&(format_broker(tenant) + &format_destination("Queue", namespaced_name, spec)));
        let resolved = manifests
            .catalog()
            .resolve_destination(&parse_key(Kind::Queue, namespaced_name));
        let name = resolved
            .as_ref()
            .map(|resolved| resolved.destination.name.as_str())
            .map_err(|error| error.reason);
        assert_eq!(name, expected, "{namespaced_name} {spec}");
    }
}

#[test]
fn queue_with_name_of_older_topic_is_conflict() {
    let manifests = parse_manifests(
        &[
            format_broker(""),
            format_destination("Topic", "shop/x", ""),
            format_destination("Queue", "shop/x", ""),
        ]
        .concat(),
    );
    let resolve = |kind| {
        manifests
            .catalog()
            .resolve_destination(&parse_key(kind, "shop/x"))
    };
    assert!(resolve(Kind::Topic).is_ok());
    assert_eq!(resolve(Kind::Queue).unwrap_err().reason, Reason::Conflict);
}

#[test]
fn responder_may_reply_only_to_authorized_requesters() {
    let requester_spec = "request: [{queue: pricing, namespace: catalog}]";
    let documents = [
        format_broker(""),
        format_destination(
            "Queue",
            "catalog/pricing",
            "allow: [{namespace: shop, verbs: [request]}]",
        ),
        format_resource("Endpoint", "shop/app", requester_spec),
        format_resource("Endpoint", "billing/app", requester_spec),
        format_resource("Endpoint", "catalog/app", "receive: [{queue: pricing}]"),
    ];
    let permissions = resolve_endpoint(&documents, "catalog/app")
        .access
        .pop_first()
        .unwrap()
        .1
        .permissions;
    assert_eq!(
        Vec::from_iter(permissions.requesters.iter().map(ToString::to_string)),
        ["test_shop_app"]
    );
    let unauthorized = resolve_endpoint(&documents, "billing/app");
    assert_eq!(
        (list_reasons(&unauthorized), unauthorized.access.len()),
        (vec![Reason::NotPermitted], 0)
    );
}

#[test]
fn invalid_entry_gets_no_config_or_permissions_and_other_entries_remain() {
    for (entry, reason) in [
        ("queue: missing", Reason::NotFound),
        (r#"queue: orders, selector: "a = 1""#, Reason::Unsupported),
        (r#"topic: news, selector: "a > 1""#, Reason::Unsupported),
        ("topic: news, subscription: {subjects: [eu]}", Reason::Invalid),
        (
            "queue: orders, push: {url: 'http://localhost/', transacted: true}",
            Reason::Unsupported,
        ),
        ("queue: orders, reply: {to: Temporary}", Reason::NotPermitted),
    ] {
        let app = format_resource(
            "Endpoint",
            "shop/app",
            &format!("send: [{{queue: orders}}], receive: [{{{entry}}}]"),
        );
        let documents = [
            format_broker(""),
            format_destination("Queue", "shop/orders", ""),
            format_destination("Topic", "shop/news", ""),
            app,
        ];
        let mut app = resolve_endpoint(&documents, "shop/app");
        assert_eq!(
            (
                list_reasons(&app),
                app.config.send.len(),
                app.config.receive.len()
            ),
            (vec![reason], 1, 0)
        );
        let permissions = app.access.pop_first().unwrap().1.permissions;
        assert!(
            permissions.receive_queues.is_empty() && permissions.subscriptions.is_empty(),
            "{entry}"
        );
    }
}

#[test]
fn shared_subscription_that_differs_from_oldest_is_conflict() {
    let format_subscriber = |namespaced_name, region| {
        let entry =
            format!(r#"topic: news, subscription: {{name: shared}}, selector: "region = '{region}'""#);
        format_resource("Endpoint", namespaced_name, &format!("receive: [{{{entry}}}]"))
    };
    let subscribers = [
        format_subscriber("shop/old", "EU"),
        format_subscriber("shop/identical", "EU"),
        format_subscriber("shop/new", "US"),
    ];
    let documents = [
        format_broker(""),
        format_destination("Topic", "shop/news", ""),
        subscribers.concat(),
    ];
    let reasons = ["shop/old", "shop/identical", "shop/new"]
        .map(|namespaced_name| list_reasons(&resolve_endpoint(&documents, namespaced_name)));
    assert_eq!(reasons, [vec![], vec![], vec![Reason::Conflict]]);
}

#[test]
fn tenant_gets_client_certificate_only_with_share_login() {
    let secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: tls, namespace: mq}\n\
                  stringData: {ca.crt: ca, tls.crt: cert, tls.key: key}\n";
    for (tenant, expects_private_key) in [("", false), ("shareLogin: true", true)] {
        let broker =
            format_broker(tenant).replace("'amqp://mq']", "'amqps://mq'], tls: {secretRef: {name: tls}}");
        let app = format_resource("Endpoint", "shop/app", "send: [{queue: orders}]");
        let config = resolve_endpoint(
            &[
                secret.into(),
                broker,
                format_destination("Queue", "shop/orders", ""),
                app,
            ],
            "shop/app",
        )
        .config;
        let tls = &config.brokers["main"].tls;
        assert_eq!(
            (tls.ca.as_deref(), tls.key.is_some()),
            (Some("ca"), expects_private_key)
        );
    }
}

#[test]
fn delete_policy_is_unsupported_only_on_unprovisioned_broker() {
    for (broker_type, expected_reason) in [("Artemis", None), ("AMQP", Some(Reason::Unsupported))] {
        let broker = format_resource(
            "Broker",
            "mq/main",
            &format!("type: {broker_type}, urls: ['amqp://mq']"),
        );
        let queue = format_destination("Queue", "mq/orders", "deletionPolicy: Delete");
        let manifests = parse_manifests(&(broker + &queue));
        let resolved = manifests
            .catalog()
            .resolve_destination(&parse_key(Kind::Queue, "mq/orders"))
            .unwrap();
        assert_eq!(
            resolved.settings_error.map(|error| error.reason),
            expected_reason,
            "{broker_type}"
        );
    }
}
