//! The manual's links, and the files that docs/architecture.md names.

use std::fs;
use std::path::{Path, PathBuf};

/// The lines of a page outside its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// As GitHub makes them from the headings.
fn anchors(page: &Path) -> Vec<String> {
    let mut anchors = Vec::new();
    for heading in prose(page).lines().filter(|line| line.starts_with('#')) {
        let mut anchor = heading.trim_start_matches('#').trim().to_lowercase();
        anchor.retain(|c| c.is_alphanumeric() || [' ', '-', '_'].contains(&c));
        anchors.push(anchor.replace(' ', "-"));
    }
    anchors
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Each file and directory below `directory`.
fn tree(directory: &Path) -> Vec<PathBuf> {
    let mut all = Vec::new();
    for path in entries(directory) {
        if path.is_dir() {
            all.extend(tree(&path));
        }
        all.push(path);
    }
    all
}

#[test]
fn each_link_leads_to_a_file_and_a_heading_that_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pages = [entries(root), entries(&root.join("docs"))].concat();
    pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
    let mut checked = 0;
    for page in pages {
        for rest in prose(&page).split("](").skip(1).filter(|rest| !rest.starts_with("http")) {
            let link = rest.split_once(')').unwrap().0;
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.clone(),
                file => page.parent().unwrap().join(file),
            };
            assert!(target.exists(), "{page:?} links to {link}");
            let has_heading = anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor);
            assert!(has_heading, "{page:?} links to {link}");
            checked += 1;
        }
    }
    assert!(checked > 50, "only {checked} links were found");
}

#[test]
fn each_file_that_the_architecture_names_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut all = [tree(&root.join("src")), tree(&root.join("tests"))].concat();
    all.push(root.join("src"));
    let page = prose(&root.join("docs/architecture.md"));
    let mut names: Vec<_> = page.split('`').skip(1).step_by(2).collect();
    names.retain(|name| name.ends_with(".rs") || name.ends_with('/'));
    assert!(names.len() > 20, "only {names:?} were found");
    for name in names {
        assert!(all.iter().any(|path| path.ends_with(name)), "there is no {name}");
    }
}

#[test]
fn each_alert_says_what_to_do_and_names_a_section_that_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let rules = fs::read_to_string(root.join("deploy/alerts.yml")).unwrap();
    let alerts = Vec::from_iter(rules.split("- alert: ").skip(1));
    assert!(alerts.len() > 10);
    for alert in alerts {
        let value =
            |key| alert.lines().find_map(|line| line.trim().strip_prefix(key)).expect(alert);
        assert!(value("action: ").ends_with(".\""), "{alert}");
        let (page, anchor) = value("manual: ").split_once('#').expect(alert);
        assert!(anchors(&root.join(page)).iter().any(|it| it == anchor), "{alert}");
    }
}
