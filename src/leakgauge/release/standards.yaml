# Each provision is [reference, what it asks, the evidence that it needs]. A row is computed or declared only
# if the run has that evidence. A reference that nobody has checked against a source does not belong here.
evidence:
  guarantee: The guarantee and its plan (3, proved)
  thresholds: The policy, stored before training (1)
  implementation: Mechanism, self-check and versions (2)
  gates: The utility gate (3, measured)
  membership: Membership attacks (3, measured)
  canaries: Positive control and canary check (3, measured)
  recitation: Recitation attack (confidential report)
  extraction: Extraction attacks (confidential report)
  release: Manifest, model card and bill of materials (4)
  purpose: Purpose (1)
  recipients: Recipients (1)
  legal_basis: Legal basis (1)
  data_origin: Origin of the data (1)
  none: ""
standards:
  - name: NIST SP 800-226
    edition: final, March 2025
    checked: against the 2023 draft and summaries of the final
    provisions:
      - ["§2.2", "State epsilon; a large one may protect little", guarantee]
      - ["§2.3", "State delta and the original parameters", guarantee]
      - ["§2.4", "State the unit of privacy; users are the safe default", guarantee]
      - ["§2.6", "Other releases of the same data stay unprotected", none]
      - ["§2.7", "Audit the claim, knowing that audits only refute", canaries]
      - ["§3.2", "Measure usefulness", gates]
      - ["§3.3", "Noise can add bias against small groups", none]
      - ["§3.5", "Neural networks memorise", membership]
      - ["§4.3", "Guard against faults of implementation", implementation]
      - ["§4.4", "Secure the raw data", none]
  - name: NIST AI RMF and its Generative AI Profile
    edition: AI 100-1 and AI 600-1
    checked: against transcriptions of the texts
    provisions:
      - ["MEASURE 2.10, MS-2.10-001", "Test for membership inference", membership]
      - ["MEASURE 2.10, MS-2.10-001", "Test for training data in the output", recitation]
      - ["MS-2.2-004", "Use privacy-enhancing techniques such as differential privacy", guarantee]
      - ["MEASURE 2.1", "Record the tests, metrics and tools", implementation]
      - ["MEASURE 2.3", "Measure performance", gates]
      - ["MEASURE 2.9", "Document the model", release]
      - ["MEASURE 2.11", "Evaluate fairness", none]
      - ["MEASURE 2.13", "Show that the tests work", canaries]
      - ["MEASURE 1.3", "Involve independent assessors", none]
      - ["MANAGE 1.1, 1.4", "Decide to proceed, and record the residual risk", none]
  - name: EU AI Act
    edition: Regulation (EU) 2024/1689; Art. 9 to 18 and Annex IV bind high-risk systems only
    checked: against the 2024 text; Regulation (EU) 2026/1744 has amended it, so check the wording
    provisions:
      - ["Art. 9(8)", "Test against thresholds that were set beforehand", thresholds]
      - ["Art. 10(2)(b)", "Record the data's origin and original purpose", data_origin]
      - ["Art. 10(2)(f)-(h)", "Examine bias and gaps in the data", none]
      - ["Art. 15(3)", "State the tested accuracy", gates]
      - ["Art. 15(5), Recital 76", "Resist attacks on confidentiality", membership]
      - ["Art. 15(5)", "Resist poisoning and evasion", none]
      - ["Annex IV 1(a)", "State the intended purpose", purpose]
      - ["Annex IV 2(a)", "Describe the methods and pre-trained parts", implementation]
      - ["Annex IV 2(g)", "Have test reports dated and signed", none]
      - ["Art. 53(1)(c)", "Keep a copyright policy, for general-purpose models", none]
  - name: GDPR
    edition: Regulation (EU) 2016/679
    checked: against a copy of the text
    provisions:
      - ["Art. 5(2)", "Be able to demonstrate what was done", release]
      - ["Art. 25(1)", "Protect data by design", guarantee]
      - ["Art. 32(1)(d)", "Test the measures", canaries]
      - ["Art. 35(7)(a)", "Describe the processing and its purpose", purpose]
      - ["Art. 35(7)(b)", "Assess its necessity, starting from its legal basis", legal_basis]
      - ["Art. 35(7)(c)", "Assess the risks", membership]
      - ["Art. 35(7)(d)", "Describe the measures", guarantee]
      - ["Art. 35(2), 36(1)", "Seek the data protection officer's advice, and consult if needed", none]
      - ["Recital 26", "Weigh all means reasonably likely to identify someone", none]
  - name: EDPB Opinion 28/2024
    edition: 17 December 2024
    checked: against quotations only
    provisions:
      - ["Para 43", "Protection must hold for every data subject, not on average", guarantee]
      - ["Para 46", "Consider who gets the model", recipients]
      - ["Para 55 (i)", "Test membership inference", membership]
      - ["Para 55 (i)", "Test attribute inference", none]
      - ["Para 55 (ii)", "Test exfiltration, here by prompts alone", extraction]
      - ["Para 55 (iii)", "Test regurgitation", recitation]
      - ["Para 55 (iv)", "Test model inversion", none]
      - ["Para 55 (v)", "Test reconstruction, here of identifiers that the text holds", extraction]
      - ["Para 58", "Keep documentation", release]
  - name: HIPAA expert determination
    edition: 45 CFR 164.514(b)(1); a worksheet for the expert, whose conclusion it is
    checked: against a copy of the text
    provisions:
      - ["(b)(1)(i)", "Name the anticipated recipient", recipients]
      - ["(b)(1)(i)", "Allow for other information that they may have; the unit should be the patient", guarantee]
      - ["(b)(1)(i)", "An expert finds the risk of identification very small", none]
      - ["(b)(1)(ii)", "Record the methods and results", membership]
