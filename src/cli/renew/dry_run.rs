//! Says what the planner would do. Of its actions, only those that observe are taken.

use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{Access, access};

use super::explain::{Explainer, reason_text};
use super::job::Job;
use super::migration::has_old_layout;
use super::plan::action::{Action, LeafSource};
use super::plan::facts::RoleAccess;
use super::plan::planner::Plan;
use super::plan::time::Time;
use super::worker::Worker;
use crate::error::call::Error;
use crate::hashicorp::vault::anchors::has;
use crate::refresh::read::read_file;
use crate::util::task::blocking;
use crate::util::time::Timestamp;

impl Worker {
    /// The lines to print, and whether no fault was found.
    pub(super) async fn dry_run(&mut self) -> (Vec<String>, bool) {
        let (mut lines, is_fine) = match self.observe_all().await {
            Ok(plan) => self.describe(&plan),
            Err(error) => (vec![format!("fault: {error}")], false),
        };
        let job = self.host.job.clone();
        let local = blocking(move || local_faults(&job)).await;
        let is_fine = is_fine && local.is_empty();
        lines.extend(local.into_iter().map(|fault| format!("fault: {fault}")));
        for line in &mut lines {
            line.insert_str(0, &format!("{}: ", self.host.job.name));
        }
        (lines, is_fine)
    }

    async fn observe_all(&mut self) -> Result<Plan, Error> {
        loop {
            let plan = self.driver.plan(&mut self.host).await?;
            let has_polled = self.host.evidence.as_ref().is_some_and(|it| it.poll.is_some());
            let observation = plan.new_work.iter().find(|action| match action {
                Action::Poll(_) => !has_polled,
                Action::ProbeListeners | Action::Survey => true,
                _ => false,
            });
            let pause = plan.new_work.iter().find_map(|action| match action {
                Action::Wait { until, .. } => Some(*until - Time::from(SystemTime::now())),
                _ => None,
            });
            match (observation, pause) {
                // A login makes a token, and a call may use one up.
                (Some(Action::Poll(_)), _) => {
                    self.driver.act(&mut self.host, &Action::Poll(RoleAccess::None)).await;
                }
                (Some(action), _) => self.driver.act(&mut self.host, action).await,
                (None, Some(pause)) => tokio::time::sleep(pause).await,
                (None, None) => return Ok(plan),
            }
        }
    }

    fn describe(&self, plan: &Plan) -> (Vec<String>, bool) {
        let view = self.host.view(plan);
        let mut lines = Vec::new();
        if let (Some(leaf), Some(end)) = (view.keys.as_ref().and_then(|it| it.leaf()), view.ends) {
            let due =
                view.due.map(|due| format!(", and is due {}", due.relative_to(Timestamp::now())));
            lines.push(format!(
                "serial {} ends at {end}{}",
                leaf.serial(),
                due.unwrap_or_default()
            ));
        }
        if let Some(explainer) = self.host.explainer() {
            let intents: Vec<_> =
                plan.new_work.iter().filter_map(|it| intent(&explainer, it)).collect();
            if intents.is_empty() {
                lines.push("would do nothing now".into());
            }
            lines.extend(intents);
        }
        lines.extend(view.kept_roots);
        lines.extend(view.warning);
        for fault in &view.faults {
            lines.push(format!("fault at step {}: {}", fault.step.name(), fault.text));
        }
        (lines, view.faults.is_empty())
    }
}

/// What a real run would meet only when it acts. Blocks.
fn local_faults(job: &Job) -> Vec<String> {
    let mut faults = Vec::new();
    for file in job.settings.identity.bootstrap().paths_mut() {
        faults.extend(read_file(file).err().map(|finding| finding.to_string()));
    }
    let password = job.settings.pkcs12_password_file.as_deref();
    faults
        .extend(password.and_then(|file| read_file(file).err()).map(|finding| finding.to_string()));
    for line in job.settings.exec.iter().chain(&job.settings.identity.vault_token_command) {
        let program = Path::new(line.program());
        if which::which(program).is_err() {
            faults.push(format!("there is no program {program:?}. Fix: correct the command"));
        }
    }
    if let Some(out) = job.issuing.as_ref().map(|issuing| &issuing.out) {
        let nearest = out.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
        if !nearest.is_dir() || access(nearest, Access::WRITE_OK).is_err() {
            faults.push(format!("{nearest:?} is not a directory that this user may write to"));
        }
    }
    if !job.sources.refused_logins.list().is_empty() {
        faults.push("Vault has refused a login within the last 15 minutes".into());
    }
    faults
}

fn intent(explainer: &Explainer<'_>, action: &Action) -> Option<String> {
    let job = explainer.job;
    let role = job.issuing.as_ref().map_or("", |issuing| &issuing.asked.role);
    Some(match action {
        Action::Adopt if job.issuing.as_ref().is_some_and(|it| has_old_layout(&it.out)) => {
            "would move its own files into .freshtls, and keep the certificate".into()
        }
        Action::Adopt => "would take over the files, since they are not its own links".into(),
        Action::Poll(_) => {
            "would log in and read the role, and issue anew unless that names the present issuer"
                .into()
        }
        Action::Issue { reason, .. } => {
            format!("would get a certificate from {role}, since {}", reason_text(*reason))
        }
        Action::Install { leaf: LeafSource::Current, roots, .. } => {
            let held = &explainer.facts.seen.current.roots;
            let mut changes = Vec::new();
            for root in roots.iter().filter(|root| !has(held, root.id)) {
                changes.push(format!("to add {}", explainer.subject(root.id)));
            }
            for root in held.iter().filter(|root| !has(roots, root.id)) {
                changes.push(format!("to remove {}", explainer.subject(root.id)));
            }
            if changes.is_empty() {
                changes.push("since it is damaged".into());
            }
            format!("would write the CA file, {}", changes.join(" and "))
        }
        Action::Install { .. } => "would write new files".into(),
        Action::Signal if job.signal.is_some() => {
            "would signal the process, since it is not known to use these files".into()
        }
        Action::Signal => "would wait for the process to notice the files".into(),
        Action::RollBack(_) => "would put the earlier files back, since these do harm".into(),
        Action::Confirm
        | Action::Glance { .. }
        | Action::Survey
        | Action::ProbeListeners
        | Action::Try(_)
        | Action::Wait { .. } => {
            return None;
        }
    })
}
