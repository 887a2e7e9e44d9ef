"""What became of one image's attack. Compiled code gives a status as its index here."""

STATUSES = {
    "success": "an example within the attack's limits, confirmed by scoring it again",
    "not_found": "this attack found no example, which does not show that there is none",
    "misclassified": "the clean image is already misclassified, so it was not attacked",
    "no_gradient": "every gradient was zero or not finite: try an attack that needs only scores",
    "unreachable": "the search did not reach the exact distance asked for inside [0, 1]",
    "unstable_model": "an image got different scores: the model is in training mode, or needs random=True",
    "bad_scores": "the model's scores are not finite",
    "rejected": "the search ended outside its limits, so the clean image is returned",
    "interrupted": "the run was stopped before this image was finished",
    "bad_input": "a pixel is outside [0, 1] or not finite, or the label or target is no other class",
}
