//! Injection under ResourceQuotas, LimitRanges and pod-level resources. The API server judges each pod.

use anyhow::{Context, Result, ensure};
use e2e::fixtures::retry_until_ok;
use e2e::harness::IntoSpec;
use serde_json::{Value, json};

use crate::app::build_pod;
use crate::control_plane::ControlPlane;

const BURSTABLE: &str = "requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: 500m, memory: 256Mi}";
const GUARANTEED: &str = "limits: {cpu: 500m, memory: 256Mi}";
const DEFAULT_SIDECAR: &str = "requests: {cpu: 10m, memory: 16Mi}, limits: {memory: 256Mi}";

/// Each field is YAML without its outer braces.
#[derive(Debug, Default)]
struct Case {
    /// One item of a LimitRange.
    limit_range: &'static str,
    /// The spec of a ResourceQuota.
    quota: &'static str,
    /// What other pods use of that quota.
    used: &'static str,
    /// The resources of the app's container.
    app: &'static str,
    /// Other fields of the pod's spec.
    pod: &'static str,
    annotations: &'static str,
    /// The expected resources of the sidecar.
    sidecar: &'static str,
}

impl Case {
    async fn create_namespace(&self, plane: &ControlPlane) -> Result<String> {
        let item = (!self.limit_range.is_empty()).then(|| self.limit_range.into_json());
        let namespace = create_limited_namespace(plane, Vec::from_iter(item)).await?;
        if !self.quota.is_empty() {
            let path = format!("/api/v1/namespaces/{namespace}/resourcequotas");
            let spec = self.quota.into_json();
            plane
                .send_request(
                    "POST",
                    &path,
                    &json!({"metadata": {"name": "quota"}, "spec": spec}),
                )
                .await?;
            // No controller runs that would write the status.
            let mut used = self.used.into_json();
            for key in spec["hard"].as_object().context("the quota has no hard")?.keys() {
                used[key] = used.get(key).cloned().unwrap_or(json!("0"));
            }
            let status = json!({"status": {"hard": spec["hard"], "used": used}});
            plane
                .send_request("PATCH", &format!("{path}/quota/status"), &status)
                .await?;
        }
        Ok(namespace)
    }

    fn build_pod(&self) -> Value {
        let mut pod = build_app_pod(self.app.into_json());
        pod["metadata"]["annotations"] = self.annotations.into_json();
        for (field, value) in self.pod.into_json().as_object().into_iter().flatten() {
            pod["spec"][field] = value.clone();
        }
        pod
    }

    /// Asserts the sidecar's resources, and returns the admitted pod.
    async fn check_admission(&self, plane: &ControlPlane, namespace: &str) -> Result<Value> {
        let pod = plane
            .admit_pod(namespace, &self.build_pod())
            .await
            .with_context(|| format!("{self:?}"))?;
        assert_eq!(
            pod["spec"]["initContainers"][0]["resources"],
            self.sidecar.into_json(),
            "{self:?}"
        );
        Ok(pod)
    }
}

fn build_app_pod(resources: Value) -> Value {
    let mut pod = build_pod("web", "shop", "true");
    pod["spec"]["containers"][0]["resources"] = resources;
    pod
}

fn remove_label(mut pod: Value) -> Value {
    pod["metadata"]["labels"].take();
    pod
}

async fn create_limited_namespace(plane: &ControlPlane, items: Vec<Value>) -> Result<String> {
    let namespace = plane.create_namespace().await?;
    if !items.is_empty() {
        let limit_range = json!({"metadata": {"name": "range"}, "spec": {"limits": items}});
        plane
            .send_request(
                "POST",
                &format!("/api/v1/namespaces/{namespace}/limitranges"),
                &limit_range,
            )
            .await?;
    }
    Ok(namespace)
}

#[rustfmt::skip]
fn list_rejecting_cases() -> Vec<Case> {
    let base = || Case { app: BURSTABLE, ..Case::default() };
    let with_quota = |quota, sidecar| Case { quota, sidecar, ..base() };
    let with_range = |limit_range, sidecar| Case { limit_range, sidecar, ..base() };
    vec![
        with_quota("hard: {limits.cpu: '4'}", "requests: {cpu: 10m, memory: 16Mi}, limits: {cpu: 500m, memory: 256Mi}"),
        Case {
            used: "limits.cpu: 3300m, limits.memory: 640Mi, cpu: 895m",
            ..with_quota(
                "hard: {limits.cpu: '4', limits.memory: 1Gi, cpu: '1'}",
                "requests: {cpu: 5m, memory: 16Mi}, limits: {cpu: 200m, memory: 128Mi}",
            )
        },
        Case {
            pod: "activeDeadlineSeconds: 60",
            ..with_quota("hard: {limits.cpu: '4'}, scopes: [Terminating]", "requests: {cpu: 10m, memory: 16Mi}, limits: {cpu: 500m, memory: 256Mi}")
        },
        Case { app: "", ..with_quota("hard: {requests.cpu: '4'}, scopes: [NotBestEffort]", "") },
        with_range("type: Container, min: {cpu: 50m, memory: 32Mi}", "requests: {cpu: 50m, memory: 32Mi}, limits: {memory: 256Mi}"),
        Case {
            app: "limits: {memory: 1Gi}",
            ..with_range("type: Container, min: {memory: 512Mi}", "requests: {cpu: 10m, memory: 512Mi}, limits: {memory: 512Mi}")
        },
        Case {
            app: "requests: {cpu: 10m}",
            ..with_range("type: Container, max: {cpu: 200m, memory: 128Mi}", "requests: {cpu: 10m, memory: 16Mi}, limits: {cpu: 200m, memory: 128Mi}")
        },
        with_range("type: Container, maxLimitRequestRatio: {cpu: '5', memory: '2'}", "requests: {cpu: 100m, memory: 128Mi}, limits: {cpu: 500m, memory: 256Mi}"),
        Case {
            annotations: "queueside.dev/cpu-request: 20m",
            ..with_range("type: Container, maxLimitRequestRatio: {cpu: '10'}", "requests: {cpu: 20m, memory: 16Mi}, limits: {cpu: 200m, memory: 256Mi}")
        },
        Case {
            app: "requests: {cpu: 5m, memory: 1Mi}",
            ..with_range("type: Container, default: {cpu: 5m}", "requests: {cpu: 10m, memory: 16Mi}, limits: {cpu: 250m, memory: 256Mi}")
        },
        with_range("type: Pod, max: {memory: 384Mi}", "requests: {cpu: 10m, memory: 16Mi}, limits: {memory: 128Mi}"),
        Case {
            pod: "initContainers: [{name: migrate, image: a, resources: {limits: {memory: 300Mi}}}]",
            ..with_range("type: Pod, max: {memory: 384Mi}", "requests: {cpu: 10m, memory: 16Mi}, limits: {memory: 84Mi}")
        },
        with_range("type: Pod, maxLimitRequestRatio: {memory: '2'}", "requests: {cpu: 10m, memory: 128Mi}, limits: {memory: 256Mi}"),
        Case {
            app: "requests: {cpu: 100m, memory: 64Mi}",
            pod: "resources: {requests: {cpu: 100m, memory: 64Mi}, limits: {cpu: '1', memory: 128Mi}}",
            sidecar: "requests: {cpu: '0', memory: '0'}, limits: {memory: 128Mi}",
            ..base()
        },
        Case {
            pod: "resources: {requests: {cpu: 500m, memory: 256Mi}, limits: {cpu: 500m, memory: 256Mi}}",
            app: GUARANTEED,
            ..with_range("type: Container, min: {cpu: 50m}", "requests: {cpu: 50m, memory: '0'}, limits: {memory: 256Mi}")
        },
    ]
}

pub async fn pod_is_admitted_where_default_sidecar_would_be_rejected() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    for case in list_rejecting_cases() {
        let namespace = case.create_namespace(&plane).await?;
        let plain_pod = remove_label(case.build_pod());
        let mut control_pod = plain_pod.clone();
        let mut containers = vec![
            json!({"name": "control", "image": "a", "restartPolicy": "Always", "resources": DEFAULT_SIDECAR.into_json()}),
        ];
        containers.extend(
            plain_pod["spec"]["initContainers"]
                .as_array()
                .cloned()
                .unwrap_or_default(),
        );
        control_pod["spec"]["initContainers"] = containers.into();
        retry_until_ok(
            &format!("a rejection of the default resources in {case:?}"),
            async || {
                ensure!(
                    plane.admit_pod(&namespace, &control_pod).await.is_err(),
                    "the pod was admitted"
                );
                Ok(())
            },
        )
        .await?;

        let without_sidecar = plane
            .admit_pod(&namespace, &plain_pod)
            .await
            .with_context(|| format!("{case:?}"))?;
        let with_sidecar = case.check_admission(&plane, &namespace).await?;
        assert_eq!(
            with_sidecar["status"]["qosClass"], without_sidecar["status"]["qosClass"],
            "{case:?}"
        );
    }
    Ok(())
}

pub async fn guaranteed_pod_stays_guaranteed_unless_annotation_lowers_request() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    let with_cpu = |cpu: &str| {
        format!("requests: {{cpu: '{cpu}', memory: 256Mi}}, limits: {{cpu: '{cpu}', memory: 256Mi}}").leak()
    };
    let build_case = |app, annotations, sidecar| Case {
        app,
        annotations,
        sidecar,
        ..Case::default()
    };
    for (case, expected_class) in [
        (build_case(GUARANTEED, "", with_cpu("500m")), "Guaranteed"),
        (
            build_case("limits: {cpu: 50m, memory: 32Mi}", "", with_cpu("250m")),
            "Guaranteed",
        ),
        (
            build_case("limits: {cpu: '8', memory: 8Gi}", "", with_cpu("1")),
            "Guaranteed",
        ),
        (
            build_case(GUARANTEED, "queueside.dev/cpu-limit: 100m", with_cpu("100m")),
            "Guaranteed",
        ),
        (
            build_case(GUARANTEED, "queueside.dev/cpu-request: '2'", with_cpu("2")),
            "Guaranteed",
        ),
        (
            Case {
                quota: "hard: {requests.cpu: 800m}",
                ..build_case(GUARANTEED, "", with_cpu("300m"))
            },
            "Guaranteed",
        ),
        (
            Case {
                limit_range: "type: Container, default: {cpu: 400m, memory: 1Gi}",
                ..build_case("", "", with_cpu("400m"))
            },
            "Guaranteed",
        ),
        (
            Case {
                pod: "resources: {limits: {cpu: '1', memory: 1Gi}}",
                quota: "hard: {limits.cpu: '1', limits.memory: 1Gi}",
                ..build_case("", "", DEFAULT_SIDECAR)
            },
            "Guaranteed",
        ),
        (
            build_case(GUARANTEED, "queueside.dev/cpu-request: 10m", DEFAULT_SIDECAR),
            "Burstable",
        ),
        (
            Case {
                quota: "hard: {limits.cpu: '4'}, scopes: [Terminating]",
                ..build_case(BURSTABLE, "", DEFAULT_SIDECAR)
            },
            "Burstable",
        ),
        // The API server defaults the pod-level requests to the containers' total before it calls the webhook.
        (
            Case {
                pod: "resources: {limits: {cpu: '1', memory: 1Gi}}",
                ..build_case(
                    BURSTABLE,
                    "",
                    "requests: {cpu: '0', memory: '0'}, limits: {memory: 256Mi}",
                )
            },
            "Burstable",
        ),
    ] {
        let namespace = case.create_namespace(&plane).await?;
        let pod = case.check_admission(&plane, &namespace).await?;
        assert_eq!(pod["status"]["qosClass"], expected_class, "{case:?}");
    }
    Ok(())
}

pub async fn lowered_limit_is_reported_and_unworkable_limit_is_refused_by_name() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    let apply_pod = async |limit_range| {
        let case = Case {
            limit_range,
            app: BURSTABLE,
            ..Case::default()
        };
        plane
            .apply(
                &case.create_namespace(&plane).await?,
                "--dry-run=server",
                &[case.build_pod()],
            )
            .await
    };

    let warnings = apply_pod("type: Pod, max: {memory: 320Mi}").await?;
    assert_eq!(
        warnings[0],
        r#"the sidecar's memory limit is 64Mi instead of 256Mi, because of LimitRange "range""#
    );

    let error = apply_pod("type: Pod, max: {memory: 300Mi}")
        .await
        .err()
        .context("the pod was admitted")?;
    let expected =
        r#"LimitRange "range" leaves 44Mi for the sidecar's memory limit, which must be at least 64Mi"#;
    assert!(format!("{error:#}").contains(expected), "{error:#}");
    Ok(())
}

/// Gives each resource one of `amounts`, in millicores or mebibytes, with the probability 1/2.
fn generate_quantities(random: &mut fastrand::Rng, amounts: &[u32]) -> Value {
    let mut quantities = json!({});
    for (resource, unit) in [("cpu", "m"), ("memory", "Mi")] {
        if let Some(amount) = random.choice(amounts).filter(|_| random.bool()) {
            quantities[resource] = format!("{amount}{unit}").into();
        }
    }
    quantities
}

pub async fn generated_limit_ranges_admit_sidecar_wherever_they_admit_app() -> Result<()> {
    let plane = ControlPlane::get_with_operator().await?;
    let mut random = fastrand::Rng::with_seed(19);
    let mut checked_count = 0;
    for _ in 0..60 {
        let mut generate_item = |range_type, minima, maxima| {
            let mut ratios = json!({});
            if let Some((resource, ratio)) = random
                .choice(["cpu", "memory"])
                .zip(random.choice(["1.1", "2", "3.3", "7"]))
            {
                ratios[resource] = ratio.into();
            }
            let min = generate_quantities(&mut random, minima);
            let max = generate_quantities(&mut random, maxima);
            json!({"type": range_type, "min": min, "max": max, "maxLimitRequestRatio": ratios})
        };
        let items = vec![
            generate_item("Container", &[1, 20, 30], &[220, 500]),
            generate_item("Pod", &[1, 50], &[440, 2000]),
        ];
        let namespace = create_limited_namespace(&plane, items.clone()).await?;
        for (request, limit) in [(200, 200), (200, 210), (70, 130)] {
            let to_quantities =
                |amount| json!({"cpu": format!("{amount}m"), "memory": format!("{amount}Mi")});
            let resources = json!({"requests": to_quantities(request), "limits": to_quantities(limit)});
            let mut pod = build_app_pod(resources.clone());
            if random.u8(..4) == 0 {
                pod["spec"]["resources"] = resources;
            }
            let Ok(without_sidecar) = plane.admit_pod(&namespace, &remove_label(pod.clone())).await else {
                continue;
            };
            let description = format!("{} under {}", pod["spec"], json!(items));
            let with_sidecar = plane
                .admit_pod(&namespace, &pod)
                .await
                .context(description.clone())?;
            if without_sidecar["status"]["qosClass"] == "Guaranteed" {
                assert_eq!(with_sidecar["status"]["qosClass"], "Guaranteed", "{description}");
            }
            checked_count += 1;
        }
    }
    assert!(
        checked_count >= 100,
        "only {checked_count} pods were valid without a sidecar"
    );
    Ok(())
}
