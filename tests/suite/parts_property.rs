//! Good and bad updates of an identity's parts, in any order and overlap.

use freshtls::testing::{Authority, CertDir, Leaf};
use freshtls::{Credentials, Keyloader, Part};
use futures_util::future::join_all;

use crate::ends::{End, from_now};
use crate::support::*;

const PARTS: [Part; 3] = [Part::Certificate, Part::Ca, Part::Crls];

/// One version of each part, and the marks by which they are known in a generation.
struct Version {
    pem: [String; 3],
    key: String,
    marks: [String; 3],
}

impl Version {
    fn new(ca: &Authority, number: usize) -> Self {
        let leaf = ca.issue(Leaf::client());
        let name = format!("extra {number}");
        let due = from_now(3600 * (1 + number as i64));
        Self {
            pem: [
                leaf.chain_pem(),
                ca.root_pem() + &Authority::new(&name).root_pem(),
                ca.crl(&[], due),
            ],
            key: leaf.key_pem().into(),
            marks: [leaf.serial().into(), format!("CN={name}"), due.to_string()],
        }
    }

    /// Cut in the middle of its last block, if it is to be bad.
    fn text(&self, part: usize, is_good: bool) -> &str {
        let pem = &self.pem[part];
        if is_good { pem } else { &pem[..pem.len() - 60] }
    }

    fn add_to(&self, push: Credentials, part: usize, is_good: bool) -> Credentials {
        let text = self.text(part, is_good);
        match part {
            0 => push.certificate(text, &*self.key),
            1 => push.ca(text),
            _ => push.crl(text),
        }
    }
}

/// What the identity must hold, and which parts must show a fault.
#[derive(Debug, PartialEq)]
struct Expected {
    marks: [String; 3],
    is_bad: [bool; 3],
}

fn observe(keys: &Keyloader) -> Expected {
    let status = keys.status();
    let (current, health) = (status.generation(), status.health());
    let extra = current.roots().map(|root| root.subject()).find(|name| name.contains("extra"));
    let is_bad = PARTS.map(|part| health.last_error_of(part).is_some());
    assert_eq!(health.last_error().is_some(), is_bad.contains(&true));
    let marks = [
        current.leaf().unwrap().serial().into(),
        extra.unwrap_or_default().into(),
        current.crl_next_update().unwrap().to_string(),
    ];
    Expected { marks, is_bad }
}

#[tokio::test(flavor = "multi_thread")]
async fn pushes_end_with_the_newest_good_value_of_each_part_and_only_its_own_fault() {
    let ca = Authority::new("root");
    let versions: Vec<_> = (0..12).map(|number| Version::new(&ca, number)).collect();
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let first = (0..3).fold(Credentials::new(), |it, part| versions[0].add_to(it, part, true));
        let (keys, sender) = Keyloader::pushed("web", first).await.unwrap();
        let mut expected = Expected { marks: versions[0].marks.clone(), is_bad: [false; 3] };
        for _ in 0..6 {
            let mut overlapping = Vec::new();
            for _ in 0..random.usize(1..6) {
                let version = &versions[random.usize(..versions.len())];
                let named = random.choose_multiple(0..3, random.clone().usize(1..=3));
                let bad: Vec<_> = named.iter().copied().filter(|_| random.u8(..4) == 0).collect();
                let mut push = Credentials::new();
                for &part in &named {
                    push = version.add_to(push, part, !bad.contains(&part));
                    if bad.is_empty() {
                        expected.marks[part].clone_from(&version.marks[part]);
                    }
                    if bad.is_empty() || bad.contains(&part) {
                        expected.is_bad[part] = !bad.is_empty();
                    }
                }
                let sender = &sender;
                overlapping.push(async move {
                    assert_eq!(sender.set(push).await.is_ok(), bad.is_empty(), "seed {seed}");
                });
            }
            join_all(overlapping).await;
            if random.u8(..4) == 0 {
                let part = random.usize(..3);
                sender.report_failure_of(PARTS[part], "its source is down");
                expected.is_bad[part] = true;
            }
            assert_eq!(observe(&keys), expected, "seed {seed}");
        }
    }
}

#[tokio::test]
async fn files_end_with_the_newest_good_value_of_each_part_and_only_its_own_fault() {
    let ca = Authority::new("root");
    let versions: Vec<_> = (0..12).map(|number| Version::new(&ca, number)).collect();
    let run = async |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let end = End::with_crl(&ca, Leaf::client()).await;
        let paths = [end.dir.cert(), end.dir.ca(), end.crl()];
        let mut expected = observe(&end.keys);
        for _ in 0..10 {
            for part in random.choose_multiple(0..3, random.clone().usize(1..=3)) {
                let version = &versions[random.usize(..versions.len())];
                let is_good = random.u8(..3) > 0;
                CertDir::replace(&paths[part], version.text(part, is_good));
                if part == 0 {
                    CertDir::replace(end.dir.key(), &version.key);
                }
                if is_good {
                    expected.marks[part].clone_from(&version.marks[part]);
                }
                expected.is_bad[part] = !is_good;
            }
            let outcome = soon(end.keys.reload()).await;
            assert_eq!(outcome.is_err(), expected.is_bad.contains(&true), "seed {seed}");
            assert_eq!(observe(&end.keys), expected, "seed {seed}");
        }
    };
    join_all((0..30).map(run)).await;
}
