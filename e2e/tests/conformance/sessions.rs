//! The JMS-style API: connections, sessions, producers and consumers that the application creates as REST resources.

use crate::prelude::*;

const APP_SPEC: &str = "send: [{queue: orders}], receive: [{queue: orders}], pool: {acquireTimeout: 30s}";

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        resources_are_created_listed_and_deleted_with_their_children,
        resource_path_from_previous_process_returns_410,
        auto_acknowledge_acks_on_next_receive_or_consumer_delete,
        client_acknowledge_acks_all_and_recover_redelivers,
        stopped_connection_pauses_delivery_but_not_sending,
        session_serializes_requests_but_delete_does_not_wait,
        lost_connection_fails_its_sessions_and_records_errors,
        connection_accepts_own_credentials_and_never_echoes_password,
        only_destinations_listed_in_endpoint_are_accessible,
        subscriber_receives_from_endpoint_subscription,
        idle_connections_are_removed_after_resource_idle_timeout,
        resource_count_over_limit_returns_429,
    ]);
}

pub const CONNECTIONS_PATH: &str = "/v1/brokers/main/connections";

/// A session on a new connection.
pub struct Session<'a> {
    app: &'a Api,
    pub connection: String,
    pub path: String,
}

impl<'a> Session<'a> {
    pub async fn open(app: &'a Api, settings: &str) -> Result<Self> {
        let connection = app.create_resource(CONNECTIONS_PATH, json!({})).await?;
        let path = app
            .create_resource(&format!("{connection}/sessions"), settings.into_json())
            .await?;
        Ok(Self {
            app,
            connection,
            path,
        })
    }

    /// Creates a resource in the collection `producers`, `consumers`, `subscribers` or `browsers`, and returns its
    /// path.
    pub async fn create_child(&self, collection: &str, destination: &str) -> Result<String> {
        self.app
            .create_resource(
                &format!("{}/{collection}", self.path),
                json!({"destination": destination}),
            )
            .await
    }

    pub fn post(&self, action: &str) -> ApiRequest {
        self.app.post(&format!("{}/{action}", self.path))
    }

    pub fn send(&self, producer: &str, body: &str) -> ApiRequest {
        self.app.post(&format!("{producer}/send")).body(body.to_owned())
    }

    pub fn receive(&self, consumer: &str, wait: &str) -> ApiRequest {
        self.app.post(&format!("{consumer}/receive")).query("wait", wait)
    }

    #[track_caller]
    pub fn receive_text(&self, consumer: &str) -> impl Future<Output = Result<String>> {
        let received = self.receive(consumer, "60s").expect_status(200);
        async move { Ok(received.await?.text()) }
    }
}

async fn resources_are_created_listed_and_deleted_with_their_children(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let brokers =
        json!([{"name": "main", "type": context.broker_kind().type_name(), "href": "/v1/brokers/main"}]);
    assert_eq!(app.get("/v1/brokers").expect_json().await?, brokers);
    let session = Session::open(&app, "").await?;
    let connection = &session.connection;
    let sessions = format!("{}/sessions", session.connection);
    assert!(
        connection.starts_with(&format!("{CONNECTIONS_PATH}/0-")),
        "{connection}"
    );
    wait_until_equal(2, || app.count_broker_connections()).await?;
    let metadata = app.get(&format!("{connection}/metadata")).expect_json().await?;
    assert_contains_all(metadata["product"].to_string().to_lowercase(), &["mq"]);
    assert_contains_all(&metadata["protocol"], &["1.0"]);

    let description = app.get(&session.path).expect_json().await?;
    assert_eq!(description["transacted"], json!(false));
    assert_eq!(description["acknowledge"], json!("auto"));
    app.delete(&app.create_resource(&sessions, json!({})).await?)
        .expect_status(204)
        .await?;
    app.post(&sessions).expect_status(201).await?;
    assert_eq!(
        collect_field(&app.get(&sessions).expect_json().await?, "href"),
        [0, 2].map(|index| format!("{sessions}/{index}"))
    );
    app.get(&format!("{sessions}/1"))
        .expect_problem(410, "gone")
        .await?;
    app.get(&format!("{sessions}/3"))
        .expect_problem(404, "not_found")
        .await?;

    let settings = json!({"destination": "orders", "priority": 7, "ttl": "1h", "persistent": false});
    let producer = app
        .create_resource(&format!("{}/producers", session.path), settings)
        .await?;
    assert_eq!(producer, format!("{sessions}/0/producers/0"));
    session.send(&producer, "x").expect_status(200).await?;
    let sent = context.receive_message("orders").await?;
    assert_eq!(sent.priority, Some(7));
    assert!(!sent.durable);
    assert!(sent.expires_at.is_some());

    app.delete(connection).expect_status(204).await?;
    session.send(&producer, "x").expect_problem(410, "gone").await?;
    assert_eq!(app.get(CONNECTIONS_PATH).expect_json().await?, json!([]));
    wait_until_equal(1, || app.count_broker_connections()).await?;
    Ok(())
}

async fn resource_path_from_previous_process_returns_410(context: TestContext) -> Result<()> {
    let first = context.declare_app(APP_SPEC).await?;
    let old = Session::open(&first, "acknowledge: client").await?;
    let second = first.crash_and_restart().await?;
    let new = Session::open(&second, "acknowledge: client").await?;
    assert_ne!(old.path, new.path);
    second
        .post(&format!("{}/acknowledge", old.path))
        .expect_problem(410, "gone")
        .await?;
    second.delete(&old.connection).expect_problem(410, "gone").await?;
    new.post("acknowledge").expect_status(204).await?;
    Ok(())
}

async fn auto_acknowledge_acks_on_next_receive_or_consumer_delete(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", 0..4).await?;
    let session = Session::open(&app, "").await?;
    let consumer = session.create_child("consumers", "orders").await?;
    assert_eq!(
        [
            session.receive_text(&consumer).await?,
            session.receive_text(&consumer).await?
        ],
        ["0", "1"]
    );
    session.post("commit").expect_problem(409, "conflict").await?;
    session.post("rollback").expect_problem(409, "conflict").await?;
    // The application may not have received the last message, so it is redelivered.
    app.delete(&session.path).expect_status(204).await?;
    context.assert_remaining_messages("orders", 3).await?;

    let session = Session::open(&app, "acknowledge: dupsOk").await?;
    let consumer = session.create_child("consumers", "orders").await?;
    session.receive_text(&consumer).await?;
    app.delete(&consumer).expect_status(204).await?;
    context.assert_remaining_messages("orders", 2).await?;
    Ok(())
}

async fn client_acknowledge_acks_all_and_recover_redelivers(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    context.publish_messages("orders", 0..3).await?;
    let session = Session::open(&app, "acknowledge: client").await?;
    let consumer = session.create_child("consumers", "orders").await?;
    assert_eq!(
        [
            session.receive_text(&consumer).await?,
            session.receive_text(&consumer).await?
        ],
        ["0", "1"]
    );
    session.post("recover").expect_status(204).await?;
    for body in ["0", "1"] {
        let redelivered = session.receive(&consumer, "60s").expect_status(200).await?;
        assert_eq!(redelivered.text().as_str(), body);
        assert_eq!(redelivered.delivery_count(), 2);
    }
    session.post("acknowledge").expect_status(204).await?;
    assert_eq!(session.receive_text(&consumer).await?, "2");
    app.delete(&session.connection).expect_status(204).await?;
    context.assert_remaining_messages("orders", 1).await?;
    assert_eq!(context.drain_queue("orders").await?, ["2"]);
    Ok(())
}

async fn stopped_connection_pauses_delivery_but_not_sending(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let session = Session::open(&app, "").await?;
    let producer = session.create_child("producers", "orders").await?;
    let consumer = session.create_child("consumers", "orders").await?;
    app.post(&format!("{}/stop", session.connection))
        .expect_status(204)
        .await?;
    session.send(&producer, "held").expect_status(200).await?;
    session.receive(&consumer, "500ms").expect_status(204).await?;
    let pending_receive = tokio::spawn(session.receive(&consumer, "60s").expect_status(200));
    app.post(&format!("{}/start", session.connection))
        .expect_status(204)
        .await?;
    assert_eq!(pending_receive.await??.text(), "held");
    Ok(())
}

async fn session_serializes_requests_but_delete_does_not_wait(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let session = Session::open(&app, "").await?;
    let producer = session.create_child("producers", "orders").await?;
    let consumer = session.create_child("consumers", "orders").await?;
    let receiving = tokio::spawn(session.receive(&consumer, "10m").expect_problem(410, "gone"));
    // The arrival of a request is not observable, so wait long enough for it to arrive.
    sleep(secs(1)).await;
    let sending = tokio::spawn(session.send(&producer, "queued").expect_problem(410, "gone"));
    sleep(ms(500)).await;
    assert!(!sending.is_finished());
    with_timeout(app.delete(&session.path).expect_status(204)).await??;
    receiving.await??;
    sending.await??;
    context.assert_remaining_messages("orders", 0).await?;
    Ok(())
}

async fn lost_connection_fails_its_sessions_and_records_errors(context: TestContext) -> Result<()> {
    let proxy = context.start_proxy().await?;
    let app = context.declare_app(APP_SPEC).await?;
    let session = Session::open(&app, "").await?;
    let producer = session.create_child("producers", "orders").await?;
    let errors = format!("{}/errors", session.connection);
    assert_eq!(app.get(&errors).expect_json().await?, json!([]));
    proxy.disconnect_all();
    let errors = wait_until(|| app.get(&errors).expect_json(), |errors| !errors[0].is_null()).await?;
    assert!(errors[0]["time"].is_string(), "{errors}");
    assert!(errors[0]["error"].is_string(), "{errors}");

    app.wait_for_metric("reconnects_total", 1).await?;
    assert_eq!(
        session
            .send(&producer, "x")
            .expect_problem(502, "connection_lost")
            .await?["sent"],
        "no"
    );
    app.delete(&session.connection).expect_status(204).await?;
    Session::open(&app, "").await?;
    Ok(())
}

async fn connection_accepts_own_credentials_and_never_echoes_password(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).arg("--log-level", "trace").await?;
    let admin = context.broker.admin_credentials();
    let client_id = context.get_name_on_broker("own");
    let credentials = json!({"username": admin.username, "password": admin.password, "clientId": client_id});
    let created = app
        .post(CONNECTIONS_PATH)
        .json(&credentials)
        .expect_status(201)
        .await?;
    // Artemis reports a connection's user only while the connection has a session.
    app.post(&format!(
        "{}/sessions",
        created.header("location").context("no Location")?
    ))
    .expect_status(201)
    .await?;
    wait_until(
        || context.broker.list_connections_by_owner(&client_id),
        |connections| connections.len() == 1 && connections[0].user == admin.username,
    )
    .await?;

    let wrong_credentials = json!({"username": admin.username, "password": "not-the-password"});
    let problem = app
        .post(CONNECTIONS_PATH)
        .json(&wrong_credentials)
        .expect_problem(403, "broker_denied")
        .await?;
    let listed = app.get(CONNECTIONS_PATH).expect_json().await?;
    assert_eq!(collect_field(&listed, "id").len(), 1);
    let output = format!("{}{problem}{listed}{}", created.text(), app.process.read_log());
    assert!(!output.contains(&admin.password.0), "{output}");
    assert!(!output.contains("not-the-password"), "{output}");
    Ok(())
}

async fn only_destinations_listed_in_endpoint_are_accessible(context: TestContext) -> Result<()> {
    context.declare_queue("payments", "");
    let app = context
        .declare_app("send: [{queue: orders}], receive: [{queue: refunds}]")
        .await?;
    let session = Session::open(&app, "").await?;
    for (collection, destination, status, code) in [
        (
            "producers",
            context.get_name_on_broker("payments"),
            404,
            "unknown_name",
        ),
        ("producers", "refunds".to_owned(), 403, "not_granted"),
        ("consumers", "orders".to_owned(), 403, "not_granted"),
    ] {
        session
            .post(collection)
            .json(&json!({"destination": destination}))
            .expect_problem(status, code)
            .await?;
    }
    session
        .post("producers")
        .json(&json!({"destinaton": "orders"}))
        .expect_problem(400, "bad_request")
        .await?;
    let sessions = format!("{}/sessions", session.connection);
    app.post(&sessions)
        .json(&json!({"acknowledge": "sometimes"}))
        .expect_problem(400, "bad_request")
        .await?;
    assert_eq!(app.post("/v1/brokers/other/connections").await?.status, 404);
    Ok(())
}

async fn subscriber_receives_from_endpoint_subscription(context: TestContext) -> Result<()> {
    let app = context
        .declare_app("send: [{topic: events}], receive: [{topic: events}]")
        .await?;
    let session = Session::open(&app, "").await?;
    let producer = session.create_child("producers", "events").await?;
    for body in ["before it was created", "after it was removed"] {
        session.send(&producer, body).expect_status(200).await?;
        let subscriber = session.create_child("subscribers", "events").await?;
        assert_eq!(session.receive_text(&subscriber).await?, body);
        app.delete(&subscriber).expect_status(204).await?;
    }
    Ok(())
}

async fn idle_connections_are_removed_after_resource_idle_timeout(context: TestContext) -> Result<()> {
    let app = context
        .declare_app(APP_SPEC)
        .arg("--resource-idle-timeout", "3s")
        .await?;
    let busy = Session::open(&app, "acknowledge: client").await?;
    let pending_receive = tokio::spawn(
        busy.receive(&busy.create_child("consumers", "orders").await?, "2m")
            .expect_status(200),
    );
    let abandoned = Session::open(&app, "").await?;
    wait_until(
        || app.get(CONNECTIONS_PATH).expect_json(),
        |connections| collect_field(connections, "id").len() == 1,
    )
    .await?;
    wait_until_equal(2, || app.count_broker_connections()).await?;
    app.get(&abandoned.path).expect_problem(410, "gone").await?;

    // A session with a pending request is not idle. After the request, it expires and its message is released.
    context.publish_messages("orders", ["unacked"]).await?;
    pending_receive.await??;
    context.assert_remaining_messages("orders", 1).await?;
    Ok(())
}

async fn resource_count_over_limit_returns_429(context: TestContext) -> Result<()> {
    let app = context.declare_app(APP_SPEC).await?;
    let session = Session::open(&app, "").await?;
    for (collection, body, remaining_capacity) in [
        (
            format!("{}/producers", session.path),
            json!({"destination": "orders"}),
            64,
        ),
        (format!("{}/sessions", session.connection), json!({}), 31),
        (CONNECTIONS_PATH.to_owned(), json!({}), 31),
    ] {
        let requests = (0..remaining_capacity + 2).map(|_| app.post(&collection).json(&body).into_future());
        let responses = try_join_all(requests).await?;
        let count = |status| {
            responses
                .iter()
                .filter(|response| response.status == status)
                .count()
        };
        assert_eq!(count(201), remaining_capacity, "{collection}");
        assert_eq!(count(429), 2, "{collection}");
        let location = responses
            .iter()
            .find_map(|response| response.header("location"))
            .context("no Location")?;
        app.delete(location).expect_status(204).await?;
        app.create_resource(&collection, body).await?;
    }
    app.stop().await?;
    wait_until_equal(0, || app.count_broker_connections()).await?;
    Ok(())
}
