//! [`OperatorTestContext`]: one test's three namespaces in the shared cluster, a Broker, and an operator that watches
//! only those namespaces.

use std::sync::Arc;

use e2e::fixtures::{ApiServer, Kubectl, Operator, SharedFixture};
use e2e::harness::Metrics;
use e2e::proxy::Proxy;
use parking_lot::Mutex;
use queueside_config::Terminus;

use crate::prelude::*;

const RESYNC_FLAGS: [&str; 2] = ["--resync", "500ms"];

pub struct OperatorTestContext {
    pub broker: Arc<TestBroker>,
    /// Contains the Broker `main`. The other two namespaces are its tenants.
    pub platform: Namespace,
    pub shop: Namespace,
    pub billing: Namespace,
    pub installation: String,
    api: Arc<ApiServer>,
    operator: Mutex<Arc<Operator>>,
}

async fn get_shared_api_server() -> Result<Arc<ApiServer>> {
    static API: SharedFixture<ApiServer> = SharedFixture::new();
    API.get_or_start(|| async {
        let api = ApiServer::start().await?;
        api.install_crds().await?;
        api.with_controllers()
    })
    .await
}

impl OperatorTestContext {
    pub async fn new(broker: Arc<TestBroker>) -> Result<Self> {
        let api = get_shared_api_server().await?;
        let client = api.create_client().await?;
        let installation = format!("t{:08x}", fastrand::u32(..));
        let platform = format!("{installation}-platform");
        let create_namespace =
            |suffix| Namespace::create(&client, format!("{installation}-{suffix}"), &platform);
        let (platform, shop, billing) = tokio::try_join!(
            create_namespace("platform"),
            create_namespace("shop"),
            create_namespace("billing")
        )?;
        let operator = Mutex::new(start_operator(&api, &installation, &RESYNC_FLAGS).await?);
        let context = Self {
            broker,
            platform,
            shop,
            billing,
            installation,
            api,
            operator,
        };
        context.add_broker("main", &context.broker).await?;
        Ok(context)
    }

    /// Applies a Broker and its Secrets in the platform namespace.
    pub async fn add_broker(&self, name: &str, broker: &TestBroker) -> Result<Resource> {
        let mut manifests = broker.build_manifests(&self.platform.name, name)?;
        manifests[0]["spec"]["tenants"] = json!([{"namespaceSelector": {}, "shareLogin": true}]);
        self.platform.apply_all(&manifests).await?;
        Ok(self.platform.get_resource("Broker", name))
    }

    pub fn get_main_broker(&self) -> Resource {
        self.platform.get_resource("Broker", "main")
    }

    pub async fn get_main_broker_condition(&self) -> Result<Value> {
        Ok(self.get_main_broker().get_status_field("conditions").await?[0].take())
    }

    /// Starts a proxy between the operator and the management API.
    pub async fn start_management_proxy(&self) -> Result<Proxy> {
        let proxy = Proxy::start(self.broker.management_addr().port()).await?;
        let url = format!("http://127.0.0.1:{}", proxy.port());
        self.get_main_broker()
            .merge_patch(json!({"spec": {"management": {"urls": [url]}}}))
            .await?;
        self.get_main_broker().wait_until_ready().await?;
        Ok(proxy)
    }

    pub fn broker_kind(&self) -> BrokerKind {
        self.broker.kind()
    }

    pub fn kubectl(&self) -> &Kubectl {
        self.api.kubectl()
    }

    pub fn operator(&self) -> Arc<Operator> {
        self.operator.lock().clone()
    }

    /// Kills the operator if it is running, and starts a new one with `flags`. `--resync` defaults to 500ms.
    pub async fn restart_operator(&self, flags: &[&str]) -> Result<()> {
        let resync = if flags.contains(&RESYNC_FLAGS[0]) {
            &[][..]
        } else {
            &RESYNC_FLAGS
        };
        self.replace_operator(&[flags, resync].concat()).await
    }

    pub async fn restart_operator_with_defaults(&self) -> Result<()> {
        self.replace_operator(&[]).await
    }

    async fn replace_operator(&self, flags: &[&str]) -> Result<()> {
        if self.operator().exit_status().is_none() {
            self.operator().kill().await?;
        }
        let operator = start_operator(&self.api, &self.installation, flags).await?;
        *self.operator.lock() = operator;
        Ok(())
    }

    pub async fn scrape_metrics(&self) -> Result<Metrics> {
        Ok(Metrics(self.operator().scrape_metrics().await?))
    }

    /// See [`Metrics::sum`].
    pub async fn get_metric(&self, selector: &str) -> Result<f64> {
        Ok(self.scrape_metrics().await?.sum(selector))
    }

    /// Waits until the operator has reconciled the Broker `main` four more times.
    pub async fn wait_for_resyncs(&self) -> Result<()> {
        let selector = format!("operator_reconciles_total broker={}/main", self.platform.name);
        let initial_count = self.get_metric(&selector).await?;
        wait_until(
            || self.get_metric(&selector),
            |count| *count >= initial_count + 4.0,
        )
        .await?;
        Ok(())
    }

    /// Returns the terminus of the shop's Queue `queue`.
    pub fn get_queue_address(&self, queue: &str) -> Terminus {
        self.broker
            .get_queue_address(&self.shop.get_name_on_broker(queue))
    }

    /// Returns the number of ready messages in the shop's Queue `queue`, or `None` if it does not exist on the
    /// broker.
    pub async fn get_depth(&self, queue: &str) -> Result<Option<u64>> {
        Ok(self
            .broker
            .get_queue_counts(&self.shop.get_name_on_broker(queue))
            .await?
            .map(|counts| counts.depth))
    }

    pub async fn publish_messages(&self, queue: &str, count: u64) -> Result<()> {
        let depth = self
            .get_depth(queue)
            .await?
            .context("the queue does not exist on the broker")?;
        let messages = Vec::from_iter((0..count).map(|number| ProtonMessage::from_text(&number.to_string())));
        self.broker
            .connect_client()
            .await?
            .send_all(&self.get_queue_address(queue), &messages)
            .await?;
        wait_until_equal(Some(depth + count), || self.get_depth(queue)).await?;
        Ok(())
    }

    /// Publishes `message` to the shop's Topic `topic`.
    pub async fn publish_to_topic(&self, topic: &str, message: ProtonMessage) -> Result<()> {
        let prefix = if self.broker_kind() == Classic {
            "VirtualTopic."
        } else {
            ""
        };
        let address = self
            .broker
            .get_topic_address(&format!("{prefix}{}", self.shop.get_name_on_broker(topic)));
        self.broker
            .connect_client()
            .await?
            .try_send_all(&address, &[message])
            .await?;
        Ok(())
    }

    /// Connects a Proton client with the credentials in the Secret of `endpoint`.
    pub async fn connect_as(&self, endpoint: &Resource) -> Result<ProtonClient> {
        self.connect(&endpoint.read_credentials().await?).await
    }

    pub async fn connect(&self, credentials: &Credentials) -> Result<ProtonClient> {
        ProtonClient::connect(&self.broker.amqp_url(), credentials).await
    }

    /// Lists the users that this context's operator has created on the broker.
    pub async fn list_users(&self) -> Result<Vec<String>> {
        let (users, field) = match self.broker_kind() {
            RabbitMq => (self.get_from_rabbitmq("users").await?, "name"),
            Artemis => (self.query_artemis("listUser", json!([""])).await?, "username"),
            Classic => return Ok(Vec::new()),
        };
        let names = iter_array(&users).filter_map(|user| user[field].as_str());
        let prefix = format!("_qs.u.{}_", self.installation);
        Ok(names
            .filter(|name| name.starts_with(&prefix))
            .map(str::to_owned)
            .collect())
    }

    /// Lists the names of this context's queues and users on the broker, and on RabbitMQ also its exchanges and
    /// policies.
    pub async fn list_broker_objects(&self) -> Result<Vec<String>> {
        let mut names = [self.broker.list_queue_names().await?, self.list_users().await?].concat();
        if self.broker_kind() == RabbitMq {
            let definitions = self.get_from_rabbitmq("definitions/%2F").await?;
            let other_names = iter_array(&definitions["exchanges"])
                .chain(iter_array(&definitions["policies"]))
                .filter_map(|object| object["name"].as_str());
            names.extend(other_names.map(|name| {
                name.trim_start_matches("_qs.q.")
                    .trim_start_matches("_qs.p.")
                    .to_owned()
            }));
        }
        names.retain(|name| name.contains(&self.installation));
        names.sort();
        names.dedup();
        Ok(names)
    }

    pub async fn get_from_rabbitmq(&self, path: &str) -> Result<Value> {
        self.broker.send_rabbitmq_request(Method::GET, path, None).await
    }

    pub async fn put_to_rabbitmq(&self, path: &str, body: impl IntoSpec) -> Result<()> {
        self.broker
            .send_rabbitmq_request(Method::PUT, path, Some(body.into_json()))
            .await?;
        Ok(())
    }

    /// Invokes an operation that returns JSON text, and parses it.
    pub async fn query_artemis(&self, operation: &str, arguments: Value) -> Result<Value> {
        Ok(self
            .broker
            .execute_operation(operation, arguments)
            .await?
            .as_str()
            .context("the operation did not return a string")?
            .parse()?)
    }

    /// Returns the effective message limit of the shop's Queue `queue` on the broker.
    pub async fn get_max_length(&self, queue: &str) -> Result<Option<u64>> {
        let name = self.shop.get_name_on_broker(queue);
        Ok(match self.broker_kind() {
            RabbitMq => self.get_effective_policy(queue).await?["max-length"].as_u64(),
            _ => self
                .query_artemis("getAddressSettingsAsJSON", json!([name]))
                .await?["maxSizeMessages"]
                .as_u64(),
        })
    }

    pub async fn get_effective_policy(&self, queue: &str) -> Result<Value> {
        let path = format!("queues/%2F/{}", self.shop.get_name_on_broker(queue));
        Ok(self.get_from_rabbitmq(&path).await?["effective_policy_definition"].take())
    }

    /// Creates a user that the operator does not manage, with access to the shop's queues whose names start with
    /// `prefix.`.
    pub async fn create_unmanaged_user(&self, prefix: &str) -> Result<Credentials> {
        let name = format!("{}-legacy", self.installation);
        let prefix = self.shop.get_name_on_broker(prefix);
        match self.broker_kind() {
            RabbitMq => {
                self.put_to_rabbitmq(&format!("users/{name}"), "password: secret, tags: ''")
                    .await?;
                let permissions =
                    json!({"configure": "^$", "write": "^amq.default$", "read": format!("^{prefix}")});
                self.put_to_rabbitmq(&format!("permissions/%2F/{name}"), permissions)
                    .await?;
            }
            Artemis => {
                self.broker
                    .execute_operation("addUser", json!([name, "secret", name, true]))
                    .await?;
                let operation = format!("addSecuritySettings({})", ["java.lang.String"; 8].join(","));
                let allowed_roles = format!("amq,{name}");
                let roles = json!([
                    format!("{prefix}.#"),
                    allowed_roles,
                    allowed_roles,
                    "amq",
                    "amq",
                    "amq",
                    "amq",
                    "amq"
                ]);
                self.broker.execute_operation(&operation, roles).await?;
            }
            Classic => return Ok(self.broker.other_app_credentials()),
        }
        Ok(create_credentials(&name, "secret"))
    }
}

async fn start_operator(api: &ApiServer, installation: &str, flags: &[&str]) -> Result<Arc<Operator>> {
    let namespaces = ["platform", "shop", "billing"]
        .map(|suffix| format!("{installation}-{suffix}"))
        .join(",");
    let arguments = [
        &["--watch-namespace", &namespaces, "--installation", installation],
        flags,
    ]
    .concat();
    Ok(Arc::new(Operator::start(api.kubeconfig(), &arguments).await?))
}
